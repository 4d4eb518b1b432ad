"""What a method is given, and what it gives back."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from torch import nn

from secateur.data import Batch, Samples, Splits
from secateur.data.splits import CALIBRATION_SAMPLES
from secateur.engine.allocation import Target
from secateur.engine.blocks import Block
from secateur.graph import Graph, Plan
from secateur.graph.surgery import copy_of, with_weights_of
from secateur.train import Checkpoints, Teacher, Training, evaluate, fit
from secateur.train.distillation import distance
from secateur.train.objective import Loss
from secateur.train.settings import FEW_SAMPLES

log = logging.getLogger(__name__)

_FOR_JUDGING = 64


@dataclass(frozen=True, eq=False)
class Job:
    model: nn.Module
    """A plain float32 copy of the user's model, on the working device. Nothing changes it."""
    graph: Graph
    splits: Splits
    data: Samples
    """What may be fitted on, in random order."""
    val: Samples | None
    training: Training
    """The final training. With no epochs, there is none."""
    metric: Callable[[nn.Module], float] | None = None
    loss: Loss | None = None
    seed: int = 0
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    @property
    def calibration(self) -> Samples:
        return self.fitted[:CALIBRATION_SAMPLES]

    @property
    def has_few_samples(self) -> bool:
        """Too few to fine-tune a repaired model on their labels, and no loss of the user's to do it by."""
        return len(self.data) < FEW_SAMPLES and self.loss is None

    @property
    def fitted(self) -> Samples:
        """What a repair and a distillation may see. On few samples, the rest are left to judge them by."""
        judging = min(_FOR_JUDGING, len(self.data) // 8) if self.trains and self.has_few_samples else 0
        return self.data[: len(self.data) - judging]

    @property
    def example(self) -> Batch:
        """A small batch, on the model's device."""
        return self.data.example().to(next(self.model.parameters()).device)

    @property
    def trains(self) -> bool:
        return bool(self.training.epochs if self.training.steps is None else self.training.steps)

    def score(self, model: nn.Module) -> float:
        """The user's metric, or else accuracy on `val` in percent."""
        if self.metric is not None:
            return self.metric(model)
        assert self.val is not None
        return evaluate(model, self.val).accuracy

    def teacher(self, plan: Plan) -> Teacher:
        return Teacher.of(self.model, self.graph, plan)

    def train_finally(
        self, model: nn.Module, checkpoints: Checkpoints, teacher: Teacher | None
    ) -> dict[str, Any]:
        """Train `model` in place, and give the notes on it. Distillation that does harm is undone."""
        if not self.trains:
            return {}
        samples = self.data if teacher is None else self.fitted
        unseen = self.data[len(samples) :]
        before = copy_of(model) if len(unseen) else None
        options: dict[str, Any] = {"teacher": teacher, "loss": self.loss, "seed": self.seed}
        history = fit(model, samples, self.training, **options, checkpoints=checkpoints / "final")
        if before is None:
            return {"training": history.to_json()}
        if not (helped := distance(model, self.model, unseen) < distance(before, self.model, unseen)):
            log.warning("training took the model further from the original, so it is undone")
            with_weights_of(before, model)
        return {"training": history.to_json(), "training_kept": helped}


@dataclass(frozen=True, eq=False)
class Pruned:
    model: nn.Module
    plan: Plan
    """In terms of the job's graph."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The method's decisions, as JSON."""
    blocks: list[str] = field(default_factory=list)
    """The submodules that became `nn.Identity`."""


Pruner = Callable[[Target, Checkpoints], Pruned]


@runtime_checkable
class Sketcher(Protocol):
    """A pruner that can tell quickly what shape it would give the model."""

    def sketch(self, target: Target) -> tuple[np.ndarray, list[Block]]:
        """The widths, and the blocks that go."""


class Method(ABC):
    """A method's settings. Each is a frozen dataclass."""

    name: ClassVar[str]
    default_epochs: ClassVar[float] = 0
    needs_validation: ClassVar[bool] = False
    removes_blocks: ClassVar[bool] = False

    @property
    def trains_early(self) -> bool:
        """Whether it trains on the data before the final training."""
        return bool(self.default_epochs)

    @property
    def calibrates(self) -> bool:
        """Whether the result depends on the data, even with no training."""
        return True

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise, before any work, if the job lacks something that the method needs."""

    @abstractmethod
    def study(self, job: Job) -> Pruner:
        """Do the work that no budget affects. A search may then try several targets."""
