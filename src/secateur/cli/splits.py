"""The images that a command works on, checked before the work starts."""

import logging
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

import numpy as np
from torch import nn

from secateur.cli import flags
from secateur.cli.loading import LoadedModel, load_model
from secateur.data import Samples, as_samples
from secateur.data.images import ImageDataset, ImageSet, open_splits
from secateur.data.images.sources import first_split, for_pruning, require_there
from secateur.errors import SecateurError
from secateur.tasks.classification.chance import PROBED, is_reordered, label_fault
from secateur.tasks.classification.predictions import evaluate

log = logging.getLogger(__name__)

Opener = Callable[[Path], dict[str, ImageSet]]


def open_both(model: flags.Model, data: flags.Data) -> tuple[LoadedModel, dict[str, ImageSet]]:
    """The model says how to read the data. A mistyped path is refused before it is fetched."""
    for path in filter(None, astuple(data)):
        require_there(path)
    return (loaded := load_model(model)), open_data(data, loaded.open)


def open_data(options: flags.Data, opener: Opener = open_splits) -> dict[str, ImageSet]:
    chosen = for_pruning(opener(options.data), options.data)
    for name, path in (("val", options.val), ("test", options.test)):
        if path is not None:
            chosen[name] = first_split(opener(path), path, name, "all")
    return chosen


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
    else:
        loaded.learn_names(datasets["data"])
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
