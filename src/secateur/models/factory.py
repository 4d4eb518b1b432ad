"""`file.py:factory`: the user's own model."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from secateur.errors import SecateurError
from secateur.models.weights import Weights, aligned


def is_factory(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def call_factory(spec: str) -> nn.Module:
    with defined_in(spec) as factory:
        model = factory()
    if not isinstance(model, nn.Module):
        raise SecateurError(f"{spec}: returned {type(model).__name__}, not a torch.nn.Module")
    return model


@contextmanager
def defined_in(spec: str) -> Iterator[Callable[..., Any]]:
    """What `file.py:name` names."""
    file, _, name = spec.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise SecateurError(f"{path}: no such file")
    module_spec = importlib.util.spec_from_file_location(f"_secateur_factory_{path.stem}", path)
    assert module_spec is not None
    assert module_spec.loader is not None
    # Dataclasses and pickle look a module up by its name.
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # so that it can import its neighbours, as a script can
    try:
        module_spec.loader.exec_module(module)
        if not callable(factory := getattr(module, name, None)):
            raise SecateurError(f"{path}: defines no function or class '{name}'")
        yield factory
    finally:
        sys.path.remove(folder)


def saved_classes(model: nn.Module, weights: Weights) -> int | None:
    """The size that the output layer has in `weights`."""
    name, _ = _output_layer(model) or ("", None)
    saved = aligned(weights, model).get(f"{name}.weight")
    return None if saved is None or saved.ndim < 2 else len(saved)


def resize_output(model: nn.Module, classes: int) -> None:
    """Give the last linear or convolution layer `classes` fresh outputs, unless it has as many."""
    _, layer = _output_layer(model) or ("", None)
    if layer is None:
        raise SecateurError(
            f"{type(model).__name__} has no linear or convolution layer to give {classes} classes"
        )
    size = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
    if getattr(layer, size) == classes:
        return
    setattr(layer, size, classes)
    layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
    if layer.bias is not None:
        layer.bias = nn.Parameter(layer.bias.new_empty(classes))
    layer.reset_parameters()


def _output_layer(model: nn.Module) -> tuple[str, nn.Linear | nn.Conv2d] | None:
    layers = [
        (name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    return layers[-1] if layers else None


def input_channels(model: nn.Module) -> int:
    convolutions = (layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return 1 if next(convolutions, 3) == 1 else 3
