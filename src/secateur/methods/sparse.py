"""Sparsity training, with which `slimming` and `similarity` both begin."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import nn

from secateur.engine.filters import scales
from secateur.errors import SecateurError
from secateur.graph.surgery import copy_of
from secateur.methods.base import Job
from secateur.methods.recipe import Recipe, Stage, is_supervised
from secateur.train import Checkpoints, History


@dataclass(frozen=True, kw_only=True)
class SparseRecipe(Recipe):
    default_epochs: ClassVar[float] = 5

    sparsity: float = 1e-3
    """The weight of the L1 penalty on batch-norm scales."""
    sparse_epochs: float = 10.0
    """The most epochs of sparsity training. It stops sooner once the loss converges."""

    def check(self, job: Job) -> None:
        if not scales(job.model, job.graph):
            raise SecateurError(
                f"{self.name} needs batch-norm scales on prunable channels; the model has none"
            )
        if self.sparse_epochs and not (self.distil or is_supervised(job)):
            raise SecateurError(f"{self.name} needs class labels in `data`, a `loss`, or its setting distil")

    def sparse_copy(
        self, job: Job, model: nn.Module, checkpoints: Checkpoints, turn: int = 0
    ) -> tuple[nn.Module, History]:
        settings = replace(
            job.training, epochs=self.sparse_epochs, steps=None, sparsity=self.sparsity, until_converged=True
        )
        sparse = copy_of(model)
        by_labels = replace(self, distil=bool(self.distil))
        return sparse, by_labels.train(job, Stage.whole(job, sparse), settings, checkpoints, turn)
