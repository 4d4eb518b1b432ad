"""The loss of one batch."""

import torch
from torch import nn

from secateur.data import Batch, Samples
from secateur.errors import SecateurError
from secateur.graph import Placement, batch_norms, set_mode
from secateur.graph.modes import differentiable_rnns
from secateur.tasks import Task
from secateur.train.distillation import Distillation
from secateur.train.settings import Training
from secateur.train.teacher import Teacher


class Objective(nn.Module):
    """A module, so that DistributedDataParallel can wrap it and see which parameters the loss leaves out."""

    def __init__(
        self, model: nn.Module, samples: Samples, teacher: Teacher | None, task: Task, settings: Training
    ) -> None:
        super().__init__()
        self.model, self.task = model, task
        self.sparsity, self.floor = settings.sparsity, settings.sparsity_floor
        self.scales = [norm.weight for norm in batch_norms(model) if norm.affine]
        if self.sparsity and not self.scales:
            raise SecateurError("sparsity training needs batch-norm scales, and the model has none")
        self.own_loss = task.user_loss is not None
        self.few_to_distil = teacher is not None and task.has_few(samples)
        example = Placement.of(model)(samples.example())
        self.loss = task.loss(model, example)
        self.distillation = (
            None if teacher is None else Distillation(teacher, task, model, example, self.few_to_distil)
        )
        if self.loss is None and teacher is None:
            raise SecateurError("training needs a known task with its targets, a `loss`, or a teacher")

    @property
    def teacher_suffices(self) -> bool:
        return self.distillation is not None and not self.own_loss

    def set_modes(self, keep_statistics: bool) -> None:
        """A student runs the eval-mode code of its teacher: no dropout, and outputs of the same form."""
        set_mode(self.model, training=self.task.takes_targets or not self.teacher_suffices)
        for norm in batch_norms(self.model):
            frozen = norm.affine and not norm.weight.requires_grad
            norm.training = not (keep_statistics or frozen)

    def forward(self, batch: Batch) -> torch.Tensor:
        terms = []
        with differentiable_rnns(self.model):
            if self.distillation is None:
                output = self.task.call(self.model, batch)
            else:
                output, distance = self.distillation(self.model, batch)
                terms.append(distance)
        is_counted = self.distillation is not None and self.task.takes_targets
        if self.loss is not None and (self.own_loss or (batch.target is not None and not is_counted)):
            terms.append(self.loss(output, batch.target))
        if self.sparsity:
            total = torch.cat(self.scales).abs().sum()  # type: ignore[arg-type]
            terms.append(self.sparsity * total.clamp(min=self.floor))
        if not all(isinstance(term, torch.Tensor) and term.ndim == 0 for term in terms):
            raise SecateurError("`loss` must return a tensor that holds a single number")
        return torch.stack(terms).sum()
