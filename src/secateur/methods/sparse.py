"""Sparsity training, with which `slimming` and `similarity` both begin."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from secateur.errors import SecateurError
from secateur.graph import Group, Placement, batch_norms, copy_of
from secateur.importance.filters import scales
from secateur.methods.base import train
from secateur.methods.job import Job
from secateur.methods.recipe import Recipe, is_supervised
from secateur.train import History
from secateur.train.norms import given_batch_norm, normalisable
from secateur.train.schedule import Schedule

_PENALTY, _PENALTY_WITH_REPAIR = 2.0, 5.0
"""What the default penalty adds to the loss at first. A repair has no use for the weights that it harms."""
_REACH = 3.0
"""How far a scale that the loss does not hold up can move over the whole training, in mean scales."""
_FLOOR = 0.5
"""The default penalty leaves this share of the scales' sum, so that it cannot take them all to zero."""
_EXAMPLES = 64


@dataclass(frozen=True)
class Sparse:
    model: nn.Module
    scales: dict[Group, np.ndarray]
    history: History


@dataclass(frozen=True, kw_only=True)
class SparseRecipe(Recipe):
    default_epochs: ClassVar[float] = 5

    sparsity: float | None = None
    """The weight of the L1 penalty on batch-norm scales. By default, it suits their number and size."""
    sparse_epochs: float = 2.0
    """The most epochs of sparsity training. It winds down sooner once the loss converges."""

    def check(self, job: Job) -> None:
        if not scales(job.model, job.graph) and not normalisable(job.model, job.graph):
            raise SecateurError(
                f"{self.name} needs prunable channels that have batch norm, or can be given it"
            )
        if self.sparse_epochs and not (self.distil or is_supervised(job)):
            raise SecateurError(f"{self.name} needs class labels in `data`, a `loss`, or its setting distil")

    def sparse_copy(self, job: Job) -> Sparse:
        model = copy_of(job.model)
        layers = {} if scales(model, job.graph) else normalisable(model, job.graph)
        with given_batch_norm(
            model, layers, job.splits.train.example(_EXAMPLES).to(Placement.of(model).device)
        ) as given:
            start = [norm.weight.detach() for norm in batch_norms(model) if norm.affine]
            total, count = float(torch.cat(start).abs().sum()) + 1e-12, sum(map(len, start))
            settings = replace(job.training, epochs=self.sparse_epochs, steps=None, until_converged=True)
            steps = Schedule(job.splits.train, settings, job.seed).steps
            penalty = _PENALTY_WITH_REPAIR if self.repair else _PENALTY
            # Adam's steps have a known size, whatever the gradient's. The schedule's mean is half its peak.
            settings = replace(
                settings,
                optimiser="adamw",
                learning_rate=None,
                scale_rate=2 * _REACH * total / count / max(steps, 1),
                sparsity=penalty / total if self.sparsity is None else self.sparsity,
                sparsity_floor=_FLOOR * total if self.sparsity is None else 0.0,
                keep_statistics=self.repair or job.training.keep_statistics,
            )
            teacher = replace(self, distil=bool(self.distil)).teacher(job, {})
            history = train(replace(job.within("sparse"), seed=job.seed + 1), model, settings, teacher)
        return Sparse(model, scales(model, job.graph, given), history)
