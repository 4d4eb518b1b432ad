"""A search for the plan that meets a budget."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from secateur.backends import Executable
from secateur.budget import Budget
from secateur.deploy import Builder, Timing
from secateur.graph import copy_of
from secateur.methods import Job, Method
from secateur.methods.base import Notes
from secateur.transforms import Plan, Resize


@dataclass(frozen=True, eq=False)
class Finished:
    plan: Plan
    model: nn.Module
    """It takes the original's input, whatever the plan's size."""
    notes: Notes
    """The method's."""
    executable: Executable


@dataclass(frozen=True, eq=False)
class Choice:
    finished: Finished
    notes: Notes
    """The search's own decisions."""
    timing: Timing | None = None
    """If the choice rests on one."""


@dataclass(eq=False)
class Search(ABC):
    job: Job
    method: Method
    budget: Budget
    round_to: int | None
    builder: Builder

    @abstractmethod
    def __post_init__(self) -> None:
        """Refuse a budget that cannot be met, before the method's long work."""

    @abstractmethod
    def choose(self, scores: Any) -> Choice: ...

    def without_cut(self) -> Choice | None:
        """If the budget is met as the model stands, which saves scoring it."""
        return None

    def finish(self, job: Job, scores: Any, plan: Plan) -> Finished:
        """Apply, reconstruct and fine-tune; then build what ships."""
        model, notes = self.method.recover(job, scores, plan)
        return Finished(plan, model, notes, self.builder.finished(model, plan[Resize]))

    def uncut(self, executable: Executable) -> Finished:
        return Finished(Plan(), copy_of(self.job.model), {}, executable)
