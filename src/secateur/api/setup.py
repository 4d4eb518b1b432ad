"""From the user's arguments to a checked job."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur.api.callbacks import loss_at, metric_at
from secateur.data import Batch, Splits, as_samples
from secateur.errors import SecateurError, first_line
from secateur.graph import Graph, trace
from secateur.graph.modes import set_mode
from secateur.graph.plain import plain_copy, unwrapped
from secateur.graph.surgery import named_tensors
from secateur.methods import Job, Method
from secateur.precision import without_tf32
from secateur.randomness import generators_restored, reseed
from secateur.report.outputs import MOST_COMPARED
from secateur.report.quality import classifies
from secateur.train import Checkpoints, Training
from secateur.train.objective import Loss

Device = str | torch.device | None
Ignored = str | nn.Module | Iterable[str | nn.Module]

# Where the user set no samples aside for a figure, a rough one is enough.
_MOST_CLASSIFIED = 1000


@contextmanager
def own_modes() -> Iterator[None]:
    """Set aside the caller's inference mode, autocast, TF32 and random state for the length of a call."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    # Autocast empties its cache only as its outermost block ends, so training within would see stale weights.
    plain = torch.autocast("cpu", enabled=False, cache_enabled=False)
    plain_too = torch.autocast(accelerator.type, enabled=False, cache_enabled=False)
    with torch.inference_mode(False), plain, plain_too, without_tf32(), generators_restored():
        yield


def prepare(
    model: nn.Module,
    data: Any,
    method: Method,
    *,
    val: Any = None,
    test: Any = None,
    least_val: int = 0,
    reports: bool = False,
    epochs: float | None = None,
    training: Training | None = None,
    ignore: Ignored = (),
    evaluate: Callable[[nn.Module], float] | None = None,
    loss: Loss | None = None,
    device: Device = None,
    seed: int = 0,
    checkpoints: str | Path | None = None,
) -> Job:
    """Decisions need `least_val` labelled samples, or `evaluate`. A job that `reports` keeps some unseen."""
    working, home = working_copy(model, device), next(model.parameters()).device
    working = working.cpu() if next(working.parameters()).is_mps else working  # the solvers need float64
    reseed(seed)
    if epochs is not None or training is None:
        training = replace(training or Training(), epochs=method.default_epochs if epochs is None else epochs)
    given = as_samples(data, working)
    graph = graph_of(working, given.shuffled(seed).example(), ignored_names(ignore, unwrapped(model)))
    trains = bool(training.epochs or training.steps or method.trains_early)
    most_spare = _MOST_CLASSIFIED if classifies(working, given.example(), "data") else MOST_COMPARED
    splits = Splits(
        given,
        None if val is None else as_samples(val, working, "val"),
        None if test is None else as_samples(test, working, "test"),
        least_val=0 if evaluate else max(least_val, method.needs_validation),
        most_spare=most_spare if reports else 0,
        trains=trains,
        seed=seed,
    )
    metric, loss = evaluate and metric_at(home, evaluate, seed), loss and loss_at(home, loss)
    job = Job(
        working,
        graph,
        splits,
        splits.train,
        splits.val,
        training,
        metric,
        loss,
        seed,
        Checkpoints(checkpoints),
    )
    method.check(job)
    return job


def working_copy(model: nn.Module, device: Device) -> nn.Module:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise SecateurError(f"the model must be an ordinary torch.nn.Module, not {type(model).__name__}")
    tensors = named_tensors(model)
    if not list(model.parameters()) or any(map(nn.parameter.is_lazy, tensors.values())):
        raise SecateurError("the model has no weights yet; if it has lazy layers, run it once first")
    for name, tensor in tensors.items():
        # A buffer may be a mask made of infinities.
        if (~tensor.isfinite() if isinstance(tensor, nn.Parameter) else tensor.isnan()).any():
            raise SecateurError(f"the model's {name} holds NaN or infinity")
    return set_mode(plain_copy(model).float().to(chosen_device(device, model)), training=False)


def chosen_device(device: Device, model: nn.Module) -> torch.device:
    """The user's choice, else the model's accelerator, else CUDA if there is one."""
    if device is None or device == "auto":
        own = next(model.parameters()).device
        return torch.device("cuda") if own.type == "cpu" and torch.cuda.is_available() else own
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise SecateurError(f"cannot use the device {device!s}: {first_line(error)}") from error


def graph_of(model: nn.Module, example: Batch, ignore: Iterable[str] = ()) -> Graph:
    return trace(model, example.to(next(model.parameters()).device), set(ignore))


def ignored_names(ignore: Ignored, model: nn.Module) -> list[str]:
    names = {module: name for name, module in model.named_modules()}
    known: dict[Any, str] = {name: name for name, _ in model.named_modules(remove_duplicate=False)}
    known = {name: names[model.get_submodule(name)] for name in known} | names
    items = [ignore] if isinstance(ignore, str | nn.Module) else list(ignore)
    for item in items:
        if item not in known:
            what = item if isinstance(item, str) else type(item).__name__
            raise SecateurError(f"ignore: the model has no submodule {what}")
    return [known[item] for item in items]
