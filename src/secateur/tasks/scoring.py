"""Score many cuts of one model: for `adaptive`'s accuracy guard, and for `sensitivity`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class Scored:
    model: nn.Module
    score: float
    """If scoring ended early, the most that it could have come to."""
    harm: float = 0.0
    """What it has lost of its parent's: the drop, or a steadier measure."""


class Scorer:
    def __init__(self, score: Callable[[nn.Module], float]) -> None:
        self._score = score

    def __call__(self, model: nn.Module, parent: Any = None, tolerance: float = math.inf) -> Scored:
        """Scoring may end once `model` is certain to have lost more than `tolerance` of its parent's."""
        score = self._score(model)
        return Scored(model, score, parent.score - score if parent else 0.0)

    def curve(self, cut: Callable[[int], nn.Module], count: int, parent: Any) -> list[float]:
        """The scores of `count` ever deeper cuts of the parent, which `cut` makes by their places."""
        return [self(cut(place)).score for place in range(count)]
