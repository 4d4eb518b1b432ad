"""The logic of `secateur train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur import storage
from secateur.api.head import head_for, with_rows
from secateur.api.models import build
from secateur.api.resuming import claim_checkpoints
from secateur.api.setup import Device, accelerated, working_copy
from secateur.data import Samples, Splits, as_samples
from secateur.data.images import ImageDataset, ImageSet, Preprocessing, mean_and_std
from secateur.data.images.class_order import PROBED
from secateur.data.images.labels import outputs_named
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.models import Origin
from secateur.models.factory import input_channels
from secateur.storage import Lineage, lineage_of, set_lineage
from secateur.tasks.classification.labels import class_scores
from secateur.tasks.classification.predictions import evaluate, predict
from secateur.train import Checkpoints, Training, fit

EPOCHS = 10
_PUBLISHERS = ("timm:", "torchvision:", "hf:")


@dataclass(frozen=True, eq=False, repr=False)
class Trained:
    model: nn.Module
    """With its lineage, ready for `storage.save`."""
    report: dict[str, Any]


def train(
    spec: str | Path,
    images: ImageSet,
    *,
    val: ImageSet | None = None,
    test: ImageSet | None = None,
    hold_out: int = 0,
    epochs: float | None = None,
    training: Training | None = None,
    weights: str | Path | None = None,
    pretrained: bool = True,
    width: float = 1.0,
    channels: int | None = None,
    preprocessing: dict[str, Any] | None = None,
    device: Device = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
) -> Trained:
    """Train a classifier for `images`, from a model spec or a saved folder.

    It starts from the folder, else `weights`, else the published weights if `pretrained` and the family has
    any, else from scratch. From scratch, inputs are normalised by the images' own mean and deviation; trained
    weights keep the preprocessing they know. `preprocessing` sets any of its fields. A trained head keeps the
    classes that it knows. `hold_out` keeps that many images out of training, as `val`: the last of each
    class. `val` and `test` are only scored, once, at the end, less any copies of training images.

    The report is {"spec", "classes", "class_names", "preprocessing", "from_scratch", "images", "params",
    "training": History as JSON, "scores": {"val" or "test": {"accuracy", "accuracy_error", "images"}}}.
    """
    if images.labels is None:
        raise SecateurError(f"{images.source}: training needs a class label for each image")
    if images.class_count < 2:
        raise SecateurError(f"{images.source}: training needs at least two classes")
    if hold_out and val is not None:
        raise SecateurError("hold_out must be 0 if there is a `val`")
    kept, held_out = images.hold_out(hold_out)
    fresh = not (Path(spec).is_dir() or weights or (pretrained and str(spec).startswith(_PUBLISHERS)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if Path(spec).is_dir():
            if weights is not None or width != 1 or channels is not None:
                raise SecateurError(f"{spec}: a saved folder has its own weights, width and channels")
            model = storage.load(spec)
        else:
            shape: dict[str, Any] = {"width": width, "channels": channels}
            shape["classes"] = images.class_count if fresh else None
            model = build(str(spec), weights=weights, pretrained=not fresh, **shape)
        origin = lineage_of(model).origin
        assert origin is not None
        channels = channels or (input_channels(model) if preprocessing else None)
        reading = _preprocessing(origin, images, channels, fresh, preprocessing or {})
        origin, model = replace(origin, preprocessing=reading), working_copy(model, device)
        inputs = as_samples(ImageDataset(images, reading, labelled=False, cached=False), model)
        model = accelerated(model, inputs.example(), device)
        if fresh:
            options = origin.options | {"classes": images.class_count}
            origin = replace(origin, options=options, class_names=images.class_names)
        else:
            model, origin = _with_head(model, origin, images, inputs, kept, is_sure=weights is None)
    lineage, names = Lineage(origin, lineage_of(model).plans), origin.class_names
    classes = _outputs(model, inputs)
    if classes != max(2, origin.options.get("classes", classes)):
        raise SecateurError(
            f"{spec}: its classifier was not found; it must be the last layer that it registers"
        )

    def samples_of(split: ImageSet) -> Samples:
        if names and split.class_names and outputs_named(split.class_names, names, classes) is None:
            raise SecateurError(f"{split.source}: none of its classes is one of {images.source}")
        return as_samples(ImageDataset(split, reading, names, classes), model)

    samples = samples_of(images)
    scored = {name: samples_of(split) for name, split in (("val", val), ("test", test)) if split is not None}
    if hold_out:
        samples, scored["val"] = samples[kept], samples[held_out]
    settings = replace(training or Training(epochs=EPOCHS), from_scratch=fresh)
    settings = settings if epochs is None else replace(settings, epochs=epochs)
    splits, progress = Splits(samples, seed=seed), Checkpoints(checkpoints)
    claim_checkpoints(progress, model, splits, settings, seed=seed)
    history = fit(model, splits.train, settings, seed=seed, checkpoints=progress)
    if scored and history.images >= len(samples):
        splits.count_as_fitted(splits.train)  # a resumed run has not read them all
    scored = {name: splits.unseen(split) for name, split in scored.items() if split.labelled}
    set_lineage(model, lineage)
    report = {
        "spec": origin.spec,
        "classes": classes,
        "class_names": names,
        "preprocessing": reading.to_json(),
        "from_scratch": fresh,
        "images": len(samples),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "training": history.to_json(),
        "scores": {name: _score(model, split) for name, split in scored.items() if len(split)},
    }
    return Trained(model.cpu(), report)


def _preprocessing(
    origin: Origin, images: ImageSet, channels: int | None, fresh: bool, changes: dict[str, Any]
) -> Preprocessing:
    """The model's own with `changes`. Random weights get the images' own mean and deviation."""
    if not (fresh or origin.preprocessing or changes.keys() >= {"size", "mean", "std"}):
        raise SecateurError(f"{origin.spec}: its preprocessing is not known; give --size, --mean and --std")
    chosen = origin.preprocessing or _as_they_are(images, channels)
    changes = changes | {
        x: changes[x] * chosen.channels for x in ("mean", "std") if len(changes.get(x, ())) == 1
    }
    chosen = replace(chosen, **changes)
    if not fresh or changes.keys() >= {"mean", "std"}:
        return chosen
    mean, std = mean_and_std(images, chosen)
    return replace(chosen, mean=changes.get("mean", mean), std=changes.get("std", std))


def _as_they_are(images: ImageSet, channels: int | None) -> Preprocessing:
    """For a model that does not say what it takes: the first image's size, in grey if that is grey."""
    (first,) = images.read([0])
    count = channels or (1 if len(first.getbands()) == 1 and first.mode != "P" else 3)
    return Preprocessing((first.height, first.width), mean=(0.0,) * count, std=(1.0,) * count)


def _with_head(
    model: nn.Module, origin: Origin, images: ImageSet, inputs: Samples, kept: np.ndarray, is_sure: bool
) -> tuple[nn.Module, Origin]:
    def probe() -> tuple[np.ndarray, np.ndarray]:
        assert images.labels is not None
        chosen = np.random.default_rng(0).permutation(kept)[:PROBED]
        return images.labels[chosen], predict(model, inputs[chosen]).classes.numpy()

    outputs = 0 if origin.options.get("classes") == 0 else _outputs(model, inputs)
    head = head_for(images, origin.class_names, outputs, probe, names_are_sure=is_sure)
    if not np.array_equal(head.rows, np.arange(outputs)):
        lineage = lineage_of(model)
        model = with_rows(model, lineage, head.rows).to(next(model.parameters()).device)
        set_lineage(model, lineage)
        origin = replace(origin, options=origin.options | {"classes": len(head.rows)})
    return model, replace(origin, class_names=head.names)


def _outputs(model: nn.Module, inputs: Samples) -> int:
    scores = class_scores(try_out(model, inputs.example(), "these images"))
    if scores is None:
        raise SecateurError("the model is not a classifier, as it does not give a row of scores per image")
    return scores.shape[1]


def _score(model: nn.Module, samples: Samples) -> dict[str, float]:
    found = evaluate(model, samples)
    return {"accuracy": found.accuracy, "accuracy_error": found.standard_error, "images": len(found)}
