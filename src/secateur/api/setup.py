"""A call's own modes, its training settings, and a working copy of the model with its graph."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError, first_line
from secateur.graph import Graph, Placement, copy_of, named_tensors, plain_copy, set_mode, trace, try_out
from secateur.graph.attention import open_attention
from secateur.graph.plain import unwrapped
from secateur.methods import Method
from secateur.models import host_of
from secateur.precision import without_tf32
from secateur.randomness import generators_restored
from secateur.train import Training

Device = str | torch.device | None
Ignored = str | nn.Module | Iterable[str | nn.Module]
_UNSET = None, "auto"


@contextmanager
def own_modes() -> Iterator[None]:
    """Set aside the caller's inference mode, autocast, TF32 and random state for the length of a call."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    # Autocast empties its cache only as its outermost block ends, so training within would see stale weights.
    plain = torch.autocast("cpu", enabled=False, cache_enabled=False)
    plain_too = torch.autocast(accelerator.type, enabled=False, cache_enabled=False)
    with torch.inference_mode(False), plain, plain_too, without_tf32(), generators_restored():
        yield


def final_training(method: Method, epochs: float | None, training: Training | None) -> Training:
    if epochs is None and training is not None:
        return training
    return replace(training or Training(), epochs=method.default_epochs if epochs is None else epochs)


def working_copy(model: nn.Module, device: Device) -> nn.Module:
    model = host_of(model).network
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise SecateurError(f"the model must be an ordinary torch.nn.Module, not {type(model).__name__}")
    tensors = named_tensors(model)
    if not list(model.parameters()) or any(map(nn.parameter.is_lazy, tensors.values())):
        raise SecateurError("the model has no weights yet; if it has lazy layers, run it once first")
    for name, tensor in tensors.items():
        # A buffer may be a mask made of infinities.
        if (~tensor.isfinite() if isinstance(tensor, nn.Parameter) else tensor.isnan()).any():
            raise SecateurError(f"the model's {name} holds NaN or infinity")
    try:
        place = Placement.of(model).device if device in _UNSET else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise SecateurError(f"cannot use the device {device!s}: {first_line(error)}") from error
    return set_mode(plain_copy(model).float().to(place), training=False)


def opened_up(working: nn.Module) -> nn.Module:
    """In place: the form in which it is traced, scored and exported, and which the user never sees."""
    return host_of(working).prepare(open_attention(working))


def accelerated(working: nn.Module, example: Batch, device: Device) -> nn.Module:
    """On CUDA, unless a device was named or the model fails there, as one that calls NumPy does."""
    if device in _UNSET and Placement.of(working).device.type == "cpu" and torch.cuda.is_available():
        with suppress(SecateurError):
            try_out(moved := copy_of(working).cuda(), example, "CUDA")
            return moved
    return working


def graph_of(working: nn.Module, example: Batch, ignore: Ignored, model: nn.Module) -> Graph:
    """`ignore` may hold submodules of the user's own `model`."""
    names = _names(ignore, unwrapped((host := host_of(model)).network)) | set(host.idle())
    return trace(working, example.to(Placement.of(working).device), names)


def _names(ignore: Ignored, model: nn.Module) -> set[str]:
    names = {module: name for name, module in model.named_modules()}
    known: dict[Any, str] = {name: name for name, _ in model.named_modules(remove_duplicate=False)}
    known = {name: names[model.get_submodule(name)] for name in known} | names
    items = [ignore] if isinstance(ignore, str | nn.Module) else list(ignore)
    for item in items:
        if item not in known:
            what = item if isinstance(item, str) else type(item).__name__
            raise SecateurError(f"ignore: the model has no submodule {what}")
    return {known[item] for item in items}
