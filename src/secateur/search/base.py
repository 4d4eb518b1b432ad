"""A search for the plan that meets a budget."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from secateur.backends import Stopwatch, Timing
from secateur.budget import Budget
from secateur.methods import Job, Method
from secateur.methods.base import Notes
from secateur.transforms import Plan


@dataclass(frozen=True, eq=False)
class Choice:
    plan: Plan
    notes: Notes
    """The search's own decisions."""
    timing: Timing | None = None
    """If the choice rests on one."""
    recovered: tuple[nn.Module, Notes] | None = None
    """If the choice rests on the finished model."""


@dataclass(eq=False)
class Search(ABC):
    job: Job
    method: Method
    budget: Budget
    round_to: int | None
    stopwatch: Stopwatch

    @abstractmethod
    def __post_init__(self) -> None:
        """Refuse a budget that cannot be met, before the method's long work."""

    @abstractmethod
    def choose(self, scores: Any) -> Choice: ...
