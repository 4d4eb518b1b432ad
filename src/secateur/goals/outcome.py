"""What a search found."""

from dataclasses import dataclass, field
from typing import Any

from secateur.goals.stopwatch import Timing
from secateur.methods import Pruned


@dataclass(frozen=True, eq=False)
class Outcome:
    pruned: Pruned
    timing: Timing
    notes: dict[str, Any] = field(default_factory=dict)
    """The search's own decisions, as JSON."""
