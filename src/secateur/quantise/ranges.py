"""Choose each activation's range by what its errors do to the output.

    minimise step²/12 · Σ g² + Σ over clipped values x of (∫ from the limit to x of rms g)²

The first term is rounding noise and the second is clipping, both to first order in the gradient g. The
integral lets a tail go for nothing where the next operator is flat, as a hard swish is below −3.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from secateur import distributed
from secateur.quantise.qdq import STEPS, Range

_DROPPED_BITS = 3
_BINS = 1 << (16 - _DROPPED_BITS)
_SAMPLED = 1 << 15
_SHARES = np.geomspace(1 / 64, 1, 49)
_CLIPPING_WEIGHT = 2
"""Clipped values all err the same way, so their harm adds up faster than noise does."""


class Histogram:
    """Its bins are the leading bits of bfloat16, sixteen to an octave, so it needs no range beforehand."""

    def __init__(self, device: torch.device) -> None:
        self._counts, self._energy = torch.zeros(2, _BINS, dtype=torch.float64, device=device)
        self._extremes = torch.zeros(2, device=device)

    def watch(self, values: torch.Tensor, *_: torch.Tensor) -> Callable[[torch.Tensor], None]:
        self._extremes = self._extremes.maximum(torch.stack([-values.amin(), values.amax()]))
        picks = _picks(values.numel(), values.device)
        bins = (values.take(picks).bfloat16().view(torch.int16).long() & 0xFFFF) >> _DROPPED_BITS

        def add(gradient: torch.Tensor) -> None:
            self._counts += bins.bincount(minlength=_BINS)
            energy = gradient.take(picks).double().square() * (values.numel() / len(picks))
            self._energy += bins.bincount(energy, minlength=_BINS)

        return add

    def best(self) -> tuple[Range, float]:
        """The range, and its harm. That is infinite if the tensor cannot be judged."""
        counts, energy = (distributed.total(x).cpu().numpy() for x in (self._counts, self._energy))
        below, above = np.max(distributed.gathered(self._extremes.cpu().numpy()), 0).tolist()
        if not np.isfinite([below, above, energy.sum()]).all() or not counts.any():
            return (0, 0), np.inf
        positive, negative = slice(1, _BINS // 2), slice(_BINS // 2 + 1, None)
        highs, lows = above * _SHARES, below * _SHARES
        clipping = _clipping(counts[positive], energy[positive], highs)[:, None]
        clipping = clipping + _clipping(counts[negative], energy[negative], lows)
        noise = (
            ((highs[:, None] + lows) / STEPS) ** 2 / 12 * (energy[positive].sum() + energy[negative].sum())
        )
        harm = (noise + _CLIPPING_WEIGHT * clipping)[::-1, ::-1]  # a tie goes to the widest
        high, low = np.unravel_index(harm.argmin(), harm.shape)
        return (-lows[-1 - low], highs[-1 - high]), float(harm.min())


def _clipping(counts: np.ndarray, energy: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For one sign, at each limit."""
    if not len(used := np.flatnonzero(counts)):
        return np.zeros(len(limits))
    middles = (
        ((used + 1 << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1) << 16).astype(np.uint32).view(np.float32)
    )
    values = np.minimum(middles, limits[-1])
    effects = np.cumsum(np.sqrt(energy[used] / counts[used]) * np.diff(values, prepend=0))
    excess = (effects - np.interp(limits, np.append(0, values), np.append(0, effects))[:, None]).clip(min=0)
    return excess**2 @ counts[used]


@cache
def _picks(count: int, device: torch.device) -> torch.Tensor:
    if count <= _SAMPLED:
        return torch.arange(count, device=device)
    return (
        torch.randint(count, (_SAMPLED,), generator=torch.Generator().manual_seed(0)).sort().values.to(device)
    )
