"""What a method is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from torch import nn

from secateur.data import Batch, Samples
from secateur.engine.allocation import Target
from secateur.engine.blocks import Block
from secateur.graph import Graph, Plan
from secateur.graph.surgery import copy_of
from secateur.train import Checkpoints, Teacher, Training, evaluate, fit
from secateur.train.objective import Loss

CALIBRATION_SAMPLES = 1024


@dataclass(frozen=True, eq=False)
class Job:
    model: nn.Module
    """A plain float32 copy of the user's model, on the working device. Nothing changes it."""
    graph: Graph
    data: Samples
    """In random order."""
    val: Samples | None
    training: Training
    """The final training. With no epochs, there is none."""
    metric: Callable[[nn.Module], float] | None = None
    loss: Loss | None = None
    seed: int = 0
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    @property
    def calibration(self) -> Samples:
        return self.data[:CALIBRATION_SAMPLES]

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
            return float(self.metric(copy_of(model)))  # it may fuse layers, or fill a cache
        assert self.val is not None
        return evaluate(model, self.val).accuracy

    def teacher(self, plan: Plan) -> Teacher:
        return Teacher.of(self.model, self.graph, plan)

    def train_finally(
        self, model: nn.Module, checkpoints: Checkpoints, teacher: Teacher | None
    ) -> dict[str, Any]:
        """Train `model` in place, and give the notes on it."""
        if not self.trains:
            return {}
        options: dict[str, Any] = {"teacher": teacher, "loss": self.loss, "seed": self.seed}
        history = fit(model, self.data, self.training, **options, checkpoints=checkpoints / "final")
        return {"training": history.to_json()}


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

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise, before any work, if the job lacks something that the method needs."""

    @abstractmethod
    def study(self, job: Job) -> Pruner:
        """Do the work that no budget affects. A search may then try several targets."""
