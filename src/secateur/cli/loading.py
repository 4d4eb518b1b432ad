"""The model that a command works on, with what it takes and gives."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur import storage
from secateur.api.models import build
from secateur.api.setup import accelerated, working_copy
from secateur.backends import OnnxModel
from secateur.cli import flags
from secateur.cli.tasks import named_task, suited
from secateur.data import Batch, as_samples
from secateur.data.images import (
    AnnotatedImages,
    ImageDataset,
    ImageSet,
    Preprocessing,
    open_annotated,
    open_splits,
)
from secateur.data.images.annotations import BoxAnnotations
from secateur.data.images.class_order import PROBED, better_order, is_borne_out
from secateur.data.images.labels import outputs_named
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.models import Origin, read_weights
from secateur.models.factory import input_channels, is_factory, resize_output, saved_classes
from secateur.storage import Lineage, lineage_of, set_lineage
from secateur.storage.atomic import finished
from secateur.storage.folder import WEIGHTS
from secateur.tasks import Classification, Detection, Task, spelt, task_suiting
from secateur.tasks.classification.labels import class_scores
from secateur.tasks.classification.predictions import predict
from secateur.transforms import SliceChannels

log = logging.getLogger(__name__)

_UNKNOWN = "its preprocessing is not known; give --size, --mean and --std"


@dataclass(eq=False)
class LoadedModel:
    model: Any
    """On the working device."""
    name: str
    preprocessing: Preprocessing
    class_names: list[str] | None
    reads_images: bool = True
    """False if only the input's size is known, which is enough to inspect or export."""
    options: flags.Model = field(kw_only=True)
    task: Task = field(default_factory=Task, kw_only=True)
    classes: int | None = field(default=None, kw_only=True)
    """None if it is not a classifier."""

    def take(self, name: str | None) -> None:
        """Settle on this task, or on the one that the model's outputs show."""
        example = Batch((self.example,))
        output = try_out(self.model, example, self._inputs)
        if name is None:
            self.task = task_suiting(self.model, output, example, [])
        else:
            self.task = named_task(name, self.options, self.preprocessing)
        self.task.adapt(self.model, example)
        self.preprocessing = suited(self.preprocessing, self.task, self.options)
        scores = class_scores(output) if isinstance(self.task, Classification) else None
        self.classes = None if scores is None else scores.shape[1]

    def open(self, path: Path) -> dict[str, ImageSet]:
        """The splits at `path`. Their annotations settle a task that the model has left open."""
        if self.classes is not None:
            return open_splits(path)
        for images in (splits := open_annotated(path)).values():
            if isinstance(images, AnnotatedImages) and (name := images.annotations.task) != self.task.name:
                if self.task.name:
                    raise SecateurError(
                        f"{path}: its labels are for {name}, and the task is {self.task.name}"
                    )
                self.take(name)
        return splits

    @property
    def example(self) -> torch.Tensor:
        shape = (2, self.preprocessing.channels, *self.preprocessing.size)
        return self.preprocessing.normalise(
            256 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
        )

    @property
    def _inputs(self) -> str:
        return "inputs of {}×{}×{}".format(*self.example.shape[1:])

    def require_classifier(self) -> None:
        if self.classes is None:
            raise SecateurError(
                f"{self.name}: is not a classifier, as this command needs; call it from Python"
            )

    def dataset(self, images: ImageSet, *, labelled: bool = True, cached: bool = True) -> ImageDataset:
        if not self.reads_images:
            raise SecateurError(f"{self.name}: {_UNKNOWN}")
        labelled &= self.classes is not None or isinstance(images, AnnotatedImages)
        is_torchvision_like = isinstance(self.task, Detection) and self.task.decode is None
        if (
            is_torchvision_like
            and not self.class_names
            and isinstance(boxes := getattr(images, "annotations", None), BoxAnnotations)
        ):
            self.class_names = boxes.after_background()
            log.warning(
                "the model has no class names, so 0 is taken for the background and 1 for %s",
                self.class_names[1],
            )
        outputs = self.classes or getattr(self.task, "classes", None)
        dataset = ImageDataset(
            images, self.preprocessing, self.class_names, outputs, labelled=labelled, cached=cached
        )
        if self._is_taken_in_order(dataset):
            self._require_right_order(dataset)
        return dataset

    def learn_names(self, dataset: ImageDataset) -> None:
        """Where labels were simply taken in order, the data's names are the true ones."""
        if self._is_taken_in_order(dataset):
            self.class_names = dataset.images.class_names
        elif isinstance(boxes := dataset.annotations, BoxAnnotations) and not self.class_names:
            fit = len(boxes.class_names or ()) == getattr(self.task, "classes", None)
            self.class_names = boxes.class_names if fit else None

    def _is_taken_in_order(self, dataset: ImageDataset) -> bool:
        names = dataset.images.class_names
        if names is None or dataset.labels is None or self.classes is None:
            return False
        return outputs_named(names, self.class_names, self.classes) is None

    def _require_right_order(self, dataset: ImageDataset) -> None:
        images = dataset.images
        assert images.class_names is not None
        found = predict(self.model, as_samples(dataset, nn.Identity()).shuffled(0)[:PROBED])
        rows, labels, predicted = (
            np.arange(images.class_count),
            np.asarray(found.labels),
            found.classes.numpy(),
        )
        order = better_order(rows, labels, predicted)
        if order is not None and is_borne_out(order, labels, predicted, len(rows)):
            label = int((order != rows).argmax())
            why = f"it takes '{images.class_names[label]}' for its class {order[label]}, not {label}"
        elif self.class_names and not is_borne_out(rows, labels, predicted, len(rows)):
            why = "it does not recognise them"
        else:
            return
        raise SecateurError(
            f"{images.source}: the classes are not the model's in this order, as {why}; "
            "give each the model's name or number for it"
        )

    def module(self) -> nn.Module:
        """The model, carrying the preprocessing and class names that are to be saved with it."""
        if not isinstance(self.model, nn.Module):
            raise SecateurError(f"{self.name}: only eval and predict take an ONNX file")
        lineage = lineage_of(self.model)
        origin = replace(
            lineage.origin or Origin(self.name),
            preprocessing=self.preprocessing if self.reads_images else None,
            class_names=self.class_names,
            task=spelt(self.task),
        )
        set_lineage(self.model, Lineage(origin, lineage.plans))
        return self.model


def load_model(options: flags.Model) -> LoadedModel:
    if options.name.lower().endswith(".onnx"):
        _refuse_weights(options)
        onnx = OnnxModel(options.name)
        loaded, known = _loaded(onnx, options, onnx.preprocessing, onnx.class_names, 3), onnx.task
    else:
        model = working_copy(open_module(options), options.device)
        origin = lineage_of(model).origin or Origin(options.name)
        loaded = _loaded(model, options, origin.preprocessing, origin.class_names, input_channels(model))
        loaded.model, known = accelerated(model, Batch((loaded.example,)), options.device), origin.task
    asked = options.task or (options.decode and Detection.name)
    loaded.take(known if known and known.startswith(asked or "") else asked)
    return loaded


def _loaded(
    model: Any, options: flags.Model, own: Preprocessing | None, class_names: list[str] | None, channels: int
) -> LoadedModel:
    """With the flags laid over the model's own preprocessing."""
    changes = preprocessing_flags(options, own.channels if own else channels)
    if own is not None:
        return LoadedModel(model, options.name, replace(own, **changes), class_names, options=options)
    if "size" not in changes:
        raise SecateurError(f"{options.name}: {_UNKNOWN}")
    preprocessing = replace(
        Preprocessing(changes["size"], mean=(0,) * channels, std=(1,) * channels), **changes
    )
    reads_images = changes.keys() >= {"mean", "std"}
    return LoadedModel(model, options.name, preprocessing, class_names, reads_images, options=options)


def is_saved(options: flags.Model) -> bool:
    return finished(options.name).is_dir() or ":" not in options.name


def open_module(options: flags.Model) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a factory's random weights must not differ between processes
        if is_saved(options):
            return _saved(options)
        if options.factory:
            raise SecateurError(f"--factory goes with a saved folder, which {options.name} is not")
        return build(options.name, weights=options.weights)


def _saved(options: flags.Model) -> nn.Module:
    folder = finished(options.name)
    if not folder.is_dir():
        hint = "; give a file of weights with --weights" * folder.is_file()
        raise SecateurError(
            f"{options.name}: is not a saved folder, timm:NAME, torchvision:NAME, hf:REPO, cifar:NAME, "
            "yolo:FILE.pt "
            f"or file.py:factory{hint}"
        )
    _refuse_weights(options)
    lineage = storage.read_lineage(folder)
    if options.factory is None:
        if lineage.origin is None or is_factory(lineage.origin.spec):
            spec = lineage.origin.spec if lineage.origin else "file.py:factory"
            raise SecateurError(
                f"{options.name}: its own code is run only if you name it, as in --factory {spec}"
            )
        return storage.load(folder)
    model = build(options.factory, pretrained=False)
    narrowed = {name for x in lineage.plans for name, kept in x[SliceChannels].tensors.items() if 0 in kept}
    whole = {name: x for name, x in read_weights(folder / WEIGHTS).items() if name not in narrowed}
    if classes := saved_classes(model, whole):
        resize_output(model, classes)
    model = storage.load(folder, model)
    set_lineage(model, replace(lineage, origin=lineage.origin or Origin(options.factory)))
    return model


def _refuse_weights(options: flags.Model) -> None:
    if options.weights is not None:
        raise SecateurError(f"{options.name}: has its own weights, so --weights does not apply")


def preprocessing_flags(options: flags.Model, channels: int) -> dict[str, Any]:
    changes = {
        "size": _numbers("size", options.size, int, 2),
        "mean": _numbers("mean", options.mean, float, channels),
        "std": _numbers("std", options.std, float, channels),
        "crop": options.crop,
        "interpolation": options.interpolation,
        "squash": options.squash,
        "pad": options.pad,
        "bgr": options.bgr,
        "fill": options.fill,
    }
    return {name: value for name, value in changes.items() if value is not None}


def _numbers(flag: str, text: str | None, kind: type, count: int) -> tuple[Any, ...] | None:
    """One number stands for all."""
    if text is None:
        return None
    try:
        numbers = tuple(map(kind, re.split(r"[,x×\s]+", text.strip("()[] "))))
    except ValueError:
        raise SecateurError(f"--{flag} takes numbers separated by commas, not {text!r}") from None
    return numbers * count if len(numbers) == 1 else numbers
