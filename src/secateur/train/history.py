"""What a training run did."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

_NEGLIGIBLE_LOSS = 0.1  # nearer zero than this, a relative change says nothing


@dataclass(frozen=True)
class History:
    losses: list[float]
    """The mean of each epoch. The last epoch may be partial."""
    converged: bool
    steps: int
    images: int
    seconds: float

    @property
    def images_per_second(self) -> float:
        return self.images / self.seconds if self.images else 0.0

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "images_per_second": self.images_per_second}


def has_converged(step_losses: torch.Tensor, steps_per_epoch: int, tolerance: float) -> bool:
    """Compare the last two epochs, or the last two quarters of a run that is shorter than four."""
    window = min(steps_per_epoch, math.ceil(len(step_losses) / 4))
    if len(step_losses) < 2:
        return False
    before, after = step_losses[-2 * window :].view(2, window).mean(1).tolist()
    return abs(before - after) < tolerance * max(abs(before), _NEGLIGIBLE_LOSS)


def last_step(step_losses: torch.Tensor, steps_per_epoch: int, tolerance: float) -> float:
    """One epoch after the first at which the loss had converged, to wind the rate down. Else infinity."""
    ends = range(2 * steps_per_epoch, len(step_losses) + 1, steps_per_epoch)
    converged = (end for end in ends if has_converged(step_losses[:end], steps_per_epoch, tolerance))
    return next(converged, math.inf) + steps_per_epoch
