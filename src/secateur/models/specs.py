"""Build a model from its spec: the steps that are the same for every family."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur.data import Batch, tensors_in
from secateur.errors import SecateurError, first_line
from secateur.graph import Placement, named_tensors, set_mode, try_out, with_weights_of
from secateur.models.blank import BlankWeights
from secateur.models.factory import call_factory, is_factory, resize_output, saved_classes
from secateur.models.family import Family
from secateur.models.origin import Origin
from secateur.models.weights import Weights, aligned, differences, fill, read_weights
from secateur.randomness import generators_restored

YOLO = "yolo:"
# Imported on demand: each library takes seconds to load.
_FAMILIES = {
    "timm": ("from_timm", "Timm"),
    "torchvision": ("from_torchvision", "Torchvision"),
    "hf": ("from_hf", "HuggingFace"),
    "cifar": ("cifar", "Cifar"),
}


def build(
    spec: str,
    *,
    weights: str | Path | None = None,
    classes: int | None = None,
    pretrained: bool = True,
    **shape: Any,
) -> tuple[nn.Module, Origin]:
    """The model in eval mode, with the file's weights, else the published ones, else random ones.

    If `classes` differs from the number that the weights have, the output layer starts afresh. `shape` may
    set `width` and `channels`.
    """
    if classes is not None and classes < 1:
        raise SecateurError(f"{spec}: a model needs at least one class, not {classes}")
    asked = {option: x for option, x in shape.items() if x is not None and (option, x) != ("width", 1)}
    channels = asked.get("channels")
    saved = None if weights is None else read_weights(weights)
    with _explained(f"{spec}: cannot build the model"):
        if is_factory(spec):
            if "width" in asked:
                raise SecateurError(f"{spec}: a factory's width cannot be set")
            return set_mode(_from_factory(spec, saved, str(weights), classes), training=False), Origin(spec)
        if spec.startswith(YOLO):
            if weights or classes or asked.keys() - {"channels"} or not pretrained:
                raise SecateurError(f"{spec}: is taken as it is; Ultralytics' own `train` can change it")
            return _from_pickle(spec)
        family = _family(spec)
        if "channels" not in family.options and channels == 3:
            del asked["channels"]
        _require_options(family, asked)
        if saved is None and not pretrained:
            origin = family.origin(None).with_options(asked | ({"classes": classes} if classes else {}))
            return set_mode(family.architecture(origin.options), training=False), replace(
                origin, class_names=None
            )
        if saved is None:
            with _explained(f"{spec}: cannot fetch the published weights"):
                saved = family.published(channels)
        model, origin = _trained(
            family, family.origin(saved).with_options(asked), saved, str(weights or spec)
        )
        if classes not in (None, origin.options.get("classes")):
            origin = origin.with_options({"classes": classes})
            model = with_weights_of(model, family.architecture(origin.options))
        return set_mode(model, training=False), origin


def rebuild(origin: Origin) -> nn.Module:
    """The architecture with random weights. It works offline, and runs no code that `origin` names."""
    if is_factory(origin.spec):
        raise SecateurError(
            f"{origin.spec}: code that a saved folder names is never run; pass the model explicitly"
        )
    if origin.spec.startswith(YOLO):
        raise SecateurError(f"{origin.spec}: a pickle is run only if you name it, as in yolo:FOLDER/yolo.pt")
    with _explained(f"{origin.spec}: cannot build the model"):
        family = _family(origin.spec)
        _require_options(family, origin.options)
        return set_mode(family.architecture(origin.options), training=False)


def rebuild_blank(origin: Origin) -> nn.Module:
    """As `rebuild`, but sooner, for a caller that fills every parameter."""
    with generators_restored(), BlankWeights():
        return rebuild(origin)


def recognised(model: nn.Module, example: Batch) -> Origin | None:
    """For a library's model that the user has built: an origin whose rebuild is seen to be the same."""
    library = type(model).__module__.partition(".")[0].replace("transformers", "hf")
    with suppress(Exception), generators_restored():  # any failure leaves it a class of the user's own
        origins = _family_class(library).likely_origins(model) if library in _FAMILIES else ()
        for origin in origins:
            twin = rebuild_blank(origin).to(Placement.of(model).device)
            if _shapes(twin) == _shapes(model):
                ours, theirs = (
                    try_out(x, example.copy(), "data") for x in (with_weights_of(model, twin), model)
                )
                if all(
                    map(partial(torch.allclose, atol=1e-5), tensors_in(ours), tensors_in(theirs), strict=True)
                ):
                    return _for_inputs(origin, example)
    return None


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in named_tensors(model).items()}


def _for_inputs(origin: Origin, example: Batch) -> Origin:
    """Inputs of another size were not made by the published preprocessing."""
    fits = origin.preprocessing and origin.preprocessing.size == example.inputs[0].shape[-2:]
    return origin if fits else replace(origin, preprocessing=None)


def _from_pickle(spec: str) -> tuple[nn.Module, Origin]:
    if importlib.util.find_spec("ultralytics") is None:
        raise SecateurError(f"{spec}: needs Ultralytics; pip install 'secateur[ultralytics]'")
    for name, value in (("YOLO_OFFLINE", "true"), ("YOLO_AUTOINSTALL", "false")):
        os.environ.setdefault(name, value)
    from secateur.models.from_ultralytics import Ultralytics, opened

    return (model := opened(spec.removeprefix(YOLO))), Ultralytics(model).origin()


def _family(spec: str) -> Family:
    prefix, _, name = spec.partition(":")
    if prefix not in _FAMILIES or not name:
        raise SecateurError(
            f"{spec}: a model is timm:NAME, torchvision:NAME, hf:REPO, cifar:NAME, yolo:FILE.pt "
            "or file.py:factory"
        )
    if prefix == "hf" and importlib.util.find_spec("transformers") is None:
        raise SecateurError(f"{spec}: needs Transformers; pip install 'secateur[hf]'")
    return _family_class(prefix)(name)


def _family_class(prefix: str) -> type[Family]:
    module, family = _FAMILIES[prefix]
    return getattr(importlib.import_module(f"secateur.models.{module}"), family)


def _require_options(family: Family, options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - family.options):
        raise SecateurError(f"{family.spec}: {unknown[0]} cannot be set for {family.prefix} models")


def _from_factory(spec: str, saved: Weights | None, source: str, classes: int | None) -> nn.Module:
    model = call_factory(spec)
    if saved is not None:
        if count := saved_classes(model, saved):
            resize_output(model, count)
        fill(model, saved, source)
    if classes is not None:
        resize_output(model, classes)
    return model


def _trained(family: Family, origin: Origin, saved: Weights, source: str) -> tuple[nn.Module, Origin]:
    with BlankWeights():
        model = family.architecture(origin.options)
    if not model.state_dict().keys() <= aligned(saved, model).keys():
        saved = family.adopt(saved, origin.options)
    if changes := differences(model, aligned(saved, model), origin.options):
        origin = replace(origin.with_options(changes), class_names=None)  # it was trained on other data
        with BlankWeights():
            model = family.architecture(origin.options)
    fill(model, saved, source)
    return model, origin


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Other people's code fails in any way it likes. The user gets one line."""
    try:
        yield
    except SecateurError:
        raise
    except Exception as error:
        raise SecateurError(f"{what} ({type(error).__name__}: {first_line(error)})") from error
