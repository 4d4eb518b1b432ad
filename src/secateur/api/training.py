"""The logic of `secateur train`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur import storage
from secateur.api.setup import Device, working_copy
from secateur.data import Samples, as_samples
from secateur.errors import SecateurError
from secateur.graph import apply_cut
from secateur.graph.surgery import with_weights_of
from secateur.images import ImageDataset, ImageSet, Preprocessing, mean_and_std
from secateur.models import Origin, build, rebuild
from secateur.storage import Lineage, lineage_of, set_lineage
from secateur.train import Checkpoints, Training, evaluate, fit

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
    preprocessing: Preprocessing | None = None,
    device: Device = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
) -> Trained:
    """Train a classifier for `images`, from a model spec or a saved folder.

    It starts from the folder, else `weights`, else the published weights if `pretrained` and the family has
    any, else from scratch. From scratch, inputs are normalised by the images' own mean and deviation; trained
    weights keep the preprocessing they know. `preprocessing` overrides both. `hold_out` keeps that many of
    the last images out of training, as `val`. `val` and `test` are only scored, once, at the end.

    The report is {"spec", "classes", "class_names", "preprocessing", "from_scratch", "images", "params",
    "training": History as JSON, "scores": {"val" or "test": {"accuracy", "accuracy_error", "images"}}}.
    """
    if images.labels is None:
        raise SecateurError(f"{images.source}: training needs a class label for each image")
    if not 0 <= hold_out < len(images) or (hold_out and val is not None):
        raise SecateurError(f"hold_out must be from 0 to {len(images) - 1}, and 0 if there is a `val`")
    classes = len(images.class_names or ()) or int(images.labels.max()) + 1
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if Path(spec).is_dir():
            if weights is not None or width != 1 or channels is not None:
                raise SecateurError(f"{spec}: a saved folder has its own weights, width and channels")
            fresh, (model, origin) = False, _from_folder(Path(spec), classes)
        else:
            fresh = weights is None and not (pretrained and str(spec).startswith(_PUBLISHERS))
            shape: dict[str, Any] = {"classes": classes, "width": width, "channels": channels}
            model, origin = build(str(spec), weights=weights, pretrained=not fresh, **shape)
    if preprocessing is None:
        preprocessing = origin.preprocessing or _as_they_are(images, channels)
        if fresh or origin.preprocessing is None:
            mean, std = mean_and_std(images, preprocessing)
            preprocessing = replace(preprocessing, mean=mean, std=std)
    names = _class_names(origin, images)
    origin = Origin(origin.spec, origin.options | {"classes": classes}, preprocessing, names)
    lineage, model = Lineage(origin, lineage_of(model).cuts), working_copy(model, device)

    def samples_of(split: ImageSet) -> Samples:
        return as_samples(ImageDataset(split, preprocessing, names, classes), model)

    samples = samples_of(images)
    scored = {name: samples_of(split) for name, split in (("val", val), ("test", test)) if split is not None}
    if hold_out:
        samples, scored["val"] = samples[:-hold_out], samples[-hold_out:]
    settings = replace(training or Training(epochs=EPOCHS), from_scratch=fresh)
    settings = settings if epochs is None else replace(settings, epochs=epochs)
    history = fit(model, samples, settings, seed=seed, checkpoints=Checkpoints(checkpoints))
    set_lineage(model, lineage)
    report = {
        "spec": origin.spec,
        "classes": classes,
        "class_names": names,
        "preprocessing": preprocessing.to_json(),
        "from_scratch": fresh,
        "images": len(samples),
        "params": sum(parameter.numel() for parameter in model.parameters()),
        "training": history.to_json(),
        "scores": {name: _score(model, split) for name, split in scored.items() if split.labelled},
    }
    return Trained(model, report)


def _from_folder(folder: Path, classes: int) -> tuple[nn.Module, Origin]:
    saved = storage.load(folder)
    lineage = lineage_of(saved)
    assert lineage.origin is not None
    if lineage.origin.options.get("classes") == classes:
        return saved, lineage.origin
    origin = replace(lineage.origin, options=lineage.origin.options | {"classes": classes}, class_names=None)
    model = rebuild(origin)
    for cut in lineage.cuts:
        model = apply_cut(model, cut)
    set_lineage(model, lineage)
    return with_weights_of(saved, model), origin


def _as_they_are(images: ImageSet, channels: int | None) -> Preprocessing:
    """For a model that does not say what it takes: the first image's size, in grey if that is grey."""
    (first,) = images.read([0])
    count = channels or (1 if len(first.getbands()) == 1 and first.mode != "P" else 3)
    return Preprocessing((first.height, first.width), mean=(0.0,) * count, std=(1.0,) * count)


def _class_names(origin: Origin, images: ImageSet) -> list[str] | None:
    """A model that already knows these classes keeps its order of them."""
    own, theirs = origin.class_names, images.class_names
    return own if own and theirs and sorted(own) == sorted(theirs) else theirs


def _score(model: nn.Module, samples: Samples) -> dict[str, float]:
    found = evaluate(model, samples)
    return {"accuracy": found.accuracy, "accuracy_error": found.standard_error, "images": len(found)}
