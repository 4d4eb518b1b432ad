"""What a method works from."""

from dataclasses import dataclass, field, replace

from torch import nn

from secateur.data import Batch, Splits
from secateur.graph import Graph, Placement
from secateur.tasks import Task
from secateur.train import Checkpoints, Training
from secateur.transforms import Freedom


@dataclass(frozen=True, eq=False)
class Job:
    model: nn.Module
    """A plain float32 copy of the user's model, on the working device. Nothing changes it."""
    graph: Graph
    task: Task
    splits: Splits
    training: Training
    """The final training. With no steps, there is none."""
    seed: int = 0
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    freedom: Freedom = field(default_factory=Freedom)

    @property
    def example(self) -> Batch:
        """A small batch, on the model's device."""
        return Placement.of(self.model).move(self.splits.train.example())

    def within(self, name: str) -> Job:
        """The same, with the checkpoints of one piece of the work."""
        return replace(self, checkpoints=self.checkpoints / name)
