"""Refusing data that cannot show which channels matter."""

import torch

from secateur.data.samples import Samples
from secateur.data.splits import CALIBRATION_SAMPLES
from secateur.errors import SecateurError

LEAST_SAMPLES = 16
_LEAST_VARIATION = 1e-3  # between samples, as a share of their magnitude


def require_variety(samples: Samples) -> None:
    """There must be enough samples that are not blank, and that differ from each other."""
    kinds: list[torch.Tensor] = []
    read = 0
    for batch in samples.stream(samples[:CALIBRATION_SAMPLES].chunks(16)):
        for row in batch.rows():
            read, values = read + 1, torch.cat([x.flatten().float().cpu() for x in row])
            if not all(map(_is_blank, row)) and not any(_is_like(values, x) for x in kinds):
                kinds.append(values)
            if len(kinds) == LEAST_SAMPLES:
                return
    rest = f"; the other {read - len(kinds):,} are blank or repeats" if read > len(kinds) else ""
    raise SecateurError(
        f"calibration needs at least {LEAST_SAMPLES} different samples, and does best with a few hundred, "
        f"but the data has {len(kinds)}{rest}"
    )


def _is_blank(sample: torch.Tensor) -> bool:
    planes = sample.flatten(1) if sample.ndim > 2 else sample.reshape(1, -1)
    return planes.shape[1] > 1 and bool((planes == planes[:, :1]).all())


def _is_like(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= _LEAST_VARIATION * first.norm())
