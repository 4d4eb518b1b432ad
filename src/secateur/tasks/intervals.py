"""How far to trust a figure. Those for a share of samples are in percent, and hold at 0 and 100% too.

Wilson (1927) for one share; Agresti and Coull (1998) for its standard error; Bonett and Price (2012) for a
difference on the same samples.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

Z_95 = 1.96
_GROUPS = 16


def wilson_interval(percent: float, count: int) -> tuple[float, float]:
    """At 95%."""
    share, prior = percent / 100, Z_95**2 / count
    centre = (share + prior / 2) / (1 + prior)
    half = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return 100 * max(0.0, centre - half), 100 * min(1.0, centre + half)


def standard_error(percent: float, count: int) -> float:
    share = (percent / 100 * count + 2) / (count + 4)
    return 100 * math.sqrt(share * (1 - share) / (count + 4))


def difference_error(lost: int, gained: int, count: int) -> float:
    """The standard error of a change in accuracy, from the samples that turned wrong and right."""
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    return 100 * math.sqrt((down + up - (down - up) ** 2) / (count + 2))


class Jackknifed:
    """Any figure over samples, with its error from leaving out a group of them at a time (Tukey 1958)."""

    def __init__(self, figure: Callable[[np.ndarray], float], count: int) -> None:
        """`figure` takes whether each sample counts."""
        self._figure, self._groups = figure, np.arange(count) % _GROUPS
        self.score = figure(np.ones(count, bool))

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def standard_error(self) -> float:
        return _spread(self._replicates)

    def paired_error(self, other: Jackknifed) -> float:
        return _spread(self._replicates - other._replicates)

    @cached_property
    def _replicates(self) -> np.ndarray:
        groups = np.unique(self._groups) if len(self) > 1 else ()
        return np.array([self._figure(self._groups != group) for group in groups])


def _spread(replicates: np.ndarray) -> float:
    known = replicates[np.isfinite(replicates)]
    return float(np.sqrt((len(known) - 1) * known.var())) if len(known) > 1 else 0.0
