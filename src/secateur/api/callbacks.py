"""The user's own `evaluate` and `loss`, called on the device that their model came from."""

import copy
import math
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur.data import tensors_in
from secateur.errors import SecateurError
from secateur.graph import Placement, copy_of
from secateur.randomness import generators_restored, reseed
from secateur.tasks import Task


@dataclass(frozen=True)
class Callbacks:
    model: nn.Module
    evaluate: Any
    loss: Any
    seed: int

    def attached_to(self, task: Task) -> Task:
        task = copy.copy(task)
        task.user_metric, task.user_loss = (
            self.evaluate and self._metric,
            None if self.loss is None else self._loss,
        )
        return task

    @generators_restored()
    def _metric(self, model: nn.Module) -> float:
        reseed(self.seed)  # every model meets the same draws of a random loader
        score = self.evaluate(copy_of(model).to(Placement.of(self.model).device))  # it may fuse layers
        if not isinstance(score, SupportsFloat) or not math.isfinite(score):
            raise SecateurError(f"evaluate must return one finite number, not {score!r:.60}")
        return float(score)

    def _loss(self, output: Any, target: Any) -> torch.Tensor:
        """A loss may hold tensors of its own, such as class weights."""
        home, device = Placement.of(self.model).device, tensors_in(output)[0].device
        if device == home:
            return self.loss(output, target)
        value = self.loss(*tree_map_only(torch.Tensor, lambda x: x.to(home), (output, target)))
        return tree_map_only(torch.Tensor, lambda x: x.to(device), value)
