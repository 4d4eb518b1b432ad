"""The user's own `evaluate` and `loss`, called on the device that their model came from."""

import copy
import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur.data import tensors_in
from secateur.errors import SecateurError
from secateur.graph.copies import copy_of
from secateur.randomness import generators_restored, reseed
from secateur.tasks import Loss, Task


def with_callbacks(
    task: Task, model: nn.Module, evaluate: Callable[[nn.Module], Any] | None, loss: Loss | None, seed: int
) -> Task:
    task, home = copy.copy(task), next(model.parameters()).device
    if evaluate is not None:
        task.user_metric = _metric_at(home, evaluate, seed)
    if loss is not None:
        task.user_loss = _loss_at(home, loss)
    return task


def _metric_at(
    home: torch.device, evaluate: Callable[[nn.Module], Any], seed: int
) -> Callable[[nn.Module], float]:
    @generators_restored()
    def metric(model: nn.Module) -> float:
        reseed(seed)  # every model meets the same draws of a random loader
        score = evaluate(copy_of(model).to(home))  # it may fuse layers, or fill a cache
        if not isinstance(score, SupportsFloat) or not math.isfinite(score):
            raise SecateurError(f"evaluate must return one finite number, not {score!r:.60}")
        return float(score)

    return metric


def _loss_at(home: torch.device, loss: Loss) -> Loss:
    """A loss may hold tensors of its own, such as class weights."""

    def moved(output: Any, target: Any) -> torch.Tensor:
        device = tensors_in(output)[0].device
        if device == home:
            return loss(output, target)
        value = loss(*tree_map_only(torch.Tensor, lambda x: x.to(home), (output, target)))
        return tree_map_only(torch.Tensor, lambda x: x.to(device), value)

    return moved
