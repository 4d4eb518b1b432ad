"""The loss of one batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur.data import Batch, Samples, tensors_in
from secateur.errors import SecateurError
from secateur.graph.modes import differentiable_rnns, set_mode
from secateur.train.distillation import Distillation
from secateur.train.labels import check_range, class_labels, class_scores
from secateur.train.running import Placement, batch_norms, evaluating
from secateur.train.settings import FEW_SAMPLES, Training
from secateur.train.teacher import Teacher

Loss = Callable[[Any, Any], torch.Tensor]

_AUXILIARY_WEIGHT = 0.3


class Objective(nn.Module):
    """A module, so that DistributedDataParallel can wrap it and see which parameters the loss leaves out."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        teacher: Teacher | None,
        loss: Loss | None,
        settings: Training,
    ) -> None:
        super().__init__()
        self.model = model
        self.sparsity, self.floor = settings.sparsity, settings.sparsity_floor
        self.scales = [norm.weight for norm in batch_norms(model) if norm.affine]
        if self.sparsity and not self.scales:
            raise SecateurError("sparsity training needs batch-norm scales, and the model has none")
        self.own_loss = loss is not None
        self.few_to_distil = teacher is not None and loss is None and len(samples) < FEW_SAMPLES
        example = Placement.of(model)(samples.example())
        self.task = loss or _cross_entropy_for(model, example)
        self.distillation = (
            None if teacher is None else Distillation(teacher, model, example, self.few_to_distil)
        )
        if self.task is None and teacher is None:
            raise SecateurError("training needs a classifier with integer labels, a `loss`, or a teacher")

    @property
    def teacher_suffices(self) -> bool:
        return self.distillation is not None and not self.own_loss

    def set_modes(self, keep_statistics: bool) -> None:
        """A student runs the eval-mode code of its teacher: no dropout, and outputs of the same form."""
        set_mode(self.model, training=not self.teacher_suffices)
        for norm in batch_norms(self.model):
            frozen = norm.affine and not norm.weight.requires_grad
            norm.training = not (keep_statistics or frozen)

    def forward(self, batch: Batch) -> torch.Tensor:
        terms = []
        with differentiable_rnns(self.model):
            if self.distillation is None:
                output = batch.run(self.model)
            else:
                output, distance = self.distillation(self.model, batch)
                terms.append(distance)
        if self.task is not None and (self.own_loss or batch.target is not None):
            terms.append(self.task(output, batch.target))
        if self.sparsity:
            total = torch.cat(self.scales).abs().sum()  # type: ignore[arg-type]
            terms.append(self.sparsity * total.clamp(min=self.floor))
        if not all(isinstance(term, torch.Tensor) and term.ndim == 0 for term in terms):
            raise SecateurError("`loss` must return a tensor that holds a single number")
        return torch.stack(terms).sum()


def _cross_entropy_for(model: nn.Module, example: Batch) -> Loss | None:
    """None unless this is a classifier with class labels."""
    if class_labels(example.target) is None:
        return None
    with evaluating(model):
        eval_output = example.run(model)
    if class_scores(eval_output) is None:
        return None
    usual_outputs = len(tensors_in(eval_output))

    def cross_entropy(output: Any, target: torch.Tensor) -> torch.Tensor:
        scores, labels = class_scores(output), target.flatten().long()
        if scores is None:
            raise SecateurError("in train mode the model does not return class scores; pass `loss`")
        check_range(labels, scores.shape[1])
        auxiliary = [x for x in tensors_in(output)[usual_outputs:] if x.shape == scores.shape]
        extra = sum(F.cross_entropy(x.float(), labels) for x in auxiliary)
        return F.cross_entropy(scores, labels) + _AUXILIARY_WEIGHT * extra

    return cross_entropy
