"""The images that a command works on, checked before the work starts."""

import logging
from pathlib import Path

import numpy as np
from torch import nn

from secateur.cli.options import DataOptions
from secateur.cli.subject import Subject
from secateur.data import Samples, as_samples
from secateur.errors import SecateurError
from secateur.images import ImageDataset, ImageSet, open_splits
from secateur.train import evaluate

log = logging.getLogger(__name__)

_PROBED = 256
_NEAR_CHANCE = 5.0
_CONSISTENT = 0.3


def open_data(options: DataOptions) -> dict[str, ImageSet]:
    """Under "data", and "val" and "test" where there are any."""
    splits = open_splits(options.data)
    first = next((name for name in ("train", "all", "val") if name in splits), None)
    if first is None:
        raise SecateurError(f"{options.data}: has only a test split, which is kept for the final figure")
    chosen = {"data": splits.pop(first)}
    chosen |= {name: images for name, images in splits.items() if name in ("val", "test")}
    for name, path in (("val", options.val), ("test", options.test)):
        if path is not None:
            chosen[name] = split_of(path, name, "all")
    return chosen


def split_of(path: Path, *wanted: str) -> ImageSet:
    """The first of these splits that there is."""
    splits = open_splits(path)
    for name in wanted:
        if name in splits:
            return splits[name]
    found = "is not split" if "all" in splits else f"has {' and '.join(splits)}"
    raise SecateurError(f"{path}: has no {wanted[0]} split; it {found}")


def samples_of(dataset: ImageDataset) -> Samples:
    return as_samples(dataset, nn.Identity())


def datasets_for(
    subject: Subject, splits: dict[str, ImageSet], *, needs_labels: bool, labelled: bool = True
) -> dict[str, ImageDataset]:
    """`needs_labels` says that the run cannot do without those of "data"."""
    datasets = {name: subject.dataset(x, labelled=labelled) for name, x in splits.items() if name != "data"}
    try:
        datasets["data"] = subject.dataset(splits["data"], labelled=labelled)
    except SecateurError as error:
        if needs_labels:
            raise
        log.warning("going on without the labels of %s", error)
        datasets["data"] = subject.dataset(splits["data"], labelled=False)
    for images in splits.values():
        images.check()
    for name in ("val", "test", "data"):
        if name in datasets and datasets[name].labels is not None:
            _require_better_than_chance(subject, datasets[name])
            subject.learn_names(datasets[name])
            break
    return datasets


def _require_better_than_chance(subject: Subject, dataset: ImageDataset) -> None:
    assert subject.classes is not None
    found, chance = evaluate(subject.model, samples_of(dataset).shuffled(0)[:_PROBED]), 100 / subject.classes
    if found.accuracy > chance + _NEAR_CHANCE:
        return
    from sklearn.metrics import adjusted_rand_score  # slow to load

    # A model that sorts the images as the labels do, under other numbers, sees them well.
    if adjusted_rand_score(np.asarray(found.labels), np.asarray(found.classes)) > _CONSISTENT:
        cause = "it does tell the classes apart, so the labels are probably in another order than its outputs"
    else:
        settings = subject.preprocessing
        mean, std = (",".join(f"{x:.3g}" for x in values) for values in (settings.mean, settings.std))
        size = "x".join(map(str, settings.size))
        cause = (
            f"the preprocessing is probably wrong (--size {size} --mean {mean} --std {std}), "
            "or else the labels or weights"
        )
    raise SecateurError(
        f"{dataset.images.source}: the unpruned model scores {found.accuracy:.1f}%, near chance "
        f"({chance:.1f}%); {cause}"
    )
