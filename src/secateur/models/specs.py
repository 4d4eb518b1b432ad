"""Build a model from its spec: the steps that are the same for every family."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from secateur.errors import SecateurError, first_line
from secateur.graph import set_mode, with_weights_of
from secateur.models.factory import call_factory, is_factory, resize_output, saved_classes
from secateur.models.family import Family
from secateur.models.origin import Origin
from secateur.models.weights import Weights, aligned, fill, read_weights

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
        family = _family(spec)
        if "channels" not in family.options and channels == 3:
            del asked["channels"]
        _require_options(family, asked)
        if saved is None and not pretrained:
            origin = _with_options(family.origin(None), asked | ({"classes": classes} if classes else {}))
            return set_mode(family.architecture(origin.options), training=False), replace(
                origin, class_names=None
            )
        if saved is None:
            with _explained(f"{spec}: cannot fetch the published weights"):
                saved = family.published(channels)
        model, origin = _trained(
            family, _with_options(family.origin(saved), asked), saved, str(weights or spec)
        )
        if classes not in (None, origin.options.get("classes")):
            origin = _with_options(origin, {"classes": classes})
            model = with_weights_of(model, family.architecture(origin.options))
        return set_mode(model, training=False), origin


def rebuild(origin: Origin) -> nn.Module:
    """The architecture with random weights. It works offline, and runs no code that `origin` names."""
    if is_factory(origin.spec):
        raise SecateurError(
            f"{origin.spec}: code that a saved folder names is never run; pass the model explicitly"
        )
    with _explained(f"{origin.spec}: cannot build the model"):
        family = _family(origin.spec)
        _require_options(family, origin.options)
        return set_mode(family.architecture(origin.options), training=False)


def _family(spec: str) -> Family:
    prefix, _, name = spec.partition(":")
    if prefix not in _FAMILIES or not name:
        raise SecateurError(
            f"{spec}: a model is timm:NAME, torchvision:NAME, hf:REPO, cifar:NAME or file.py:factory"
        )
    if prefix == "hf" and importlib.util.find_spec("transformers") is None:
        raise SecateurError(f"{spec}: needs Transformers; pip install 'secateur[hf]'")
    module, family = _FAMILIES[prefix]
    return getattr(importlib.import_module(f"secateur.models.{module}"), family)(name)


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
    model = family.architecture(origin.options)
    if not model.state_dict().keys() <= aligned(saved, model).keys():
        saved = family.adopt(saved, origin.options)
    if changes := _differences(model, aligned(saved, model), origin.options):
        origin = replace(_with_options(origin, changes), class_names=None)  # it was trained on other data
        model = family.architecture(origin.options)
    fill(model, saved, source)
    return model, origin


def _differences(model: nn.Module, saved: Weights, options: dict[str, Any]) -> dict[str, int]:
    """The classes and input channels that `saved` was trained with, where they are not the model's."""
    changes, classes = {}, options.get("classes")
    for key, tensor in model.state_dict().items():
        ours, theirs = tensor.shape, saved.get(key, tensor).shape
        if ours == theirs or len(ours) != len(theirs):
            continue
        if len(ours) == 4 and (ours[1], theirs[1]) == (options.get("channels"), 1):
            changes["channels"] = 1
        # A detector has several outputs for each class.
        elif classes and len(ours) > 1 and ours[1:] == theirs[1:] and ours[0] % classes == 0:
            changes["classes"] = max(1, theirs[0] * classes // ours[0])
    return changes


def _with_options(origin: Origin, changes: dict[str, Any]) -> Origin:
    """Change options, and keep the class names and the preprocessing true to them."""
    options, names, preprocessing = origin.options | changes, origin.class_names, origin.preprocessing
    if names and len(names) != options["classes"]:
        names = None
    if preprocessing and preprocessing.channels != (
        channels := options.get("channels", preprocessing.channels)
    ):
        mean, std = ((fmean(values),) * channels for values in (preprocessing.mean, preprocessing.std))
        preprocessing = replace(preprocessing, mean=mean, std=std)
    return Origin(origin.spec, options, preprocessing, names)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Other people's code fails in any way it likes. The user gets one line."""
    try:
        yield
    except SecateurError:
        raise
    except Exception as error:
        raise SecateurError(f"{what} ({type(error).__name__}: {first_line(error)})") from error
