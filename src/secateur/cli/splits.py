"""The images that a command works on, checked before the work starts."""

import logging
from pathlib import Path

import numpy as np
from torch import nn

from secateur.cli import flags
from secateur.cli.loading import LoadedModel
from secateur.data import Samples, as_samples
from secateur.data.images import ImageDataset, ImageSet, open_splits
from secateur.errors import SecateurError
from secateur.tasks.classification.chance import PROBED, is_reordered, label_fault
from secateur.tasks.classification.predictions import evaluate

log = logging.getLogger(__name__)


def open_data(options: flags.Data) -> dict[str, ImageSet]:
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
    loaded: LoadedModel,
    splits: dict[str, ImageSet],
    *,
    needs_labels: bool,
    labelled: bool = True,
    drawn: np.ndarray | None = None,
) -> dict[str, ImageDataset]:
    """`needs_labels` says that the run cannot do without those of "data".

    `drawn` narrows the check of "data" to the images that the run may read.
    """
    datasets = {name: loaded.dataset(x, labelled=labelled) for name, x in splits.items() if name != "data"}
    try:
        datasets["data"] = loaded.dataset(splits["data"], labelled=labelled)
    except SecateurError as error:
        if needs_labels:
            raise
        log.warning("going on without the labels of %s", error)
        datasets["data"] = loaded.dataset(splits["data"], labelled=False)
    for name, dataset in datasets.items():
        dataset.images.check(drawn if name == "data" else None)
    # The labels of "data" matter only if the run needs them, or if they are all there is to score on.
    scored = ("val", "test", "data") if needs_labels or len(splits) == 1 else ("val", "test")
    for name in scored:
        if name in datasets and datasets[name].labels is not None:
            way_out = "; --no-labels goes on without them" if name == "data" and not needs_labels else ""
            _require_better_than_chance(loaded, datasets[name], way_out)
            loaded.learn_names(datasets[name])
            break
    return datasets


def _require_better_than_chance(loaded: LoadedModel, dataset: ImageDataset, way_out: str) -> None:
    found = evaluate(loaded.model, samples_of(dataset).shuffled(0)[:PROBED])
    if (fault := label_fault(found)) is None:
        return
    if not is_reordered(found):
        settings = loaded.preprocessing
        mean, std = (",".join(f"{x:.3g}" for x in values) for values in (settings.mean, settings.std))
        size = "x".join(map(str, settings.size))
        fault += (
            f"; the preprocessing is probably wrong (--size {size} --mean {mean} --std {std}), "
            "or else the labels or weights"
        )
    raise SecateurError(f"{dataset.images.source}: {fault}{way_out}")
