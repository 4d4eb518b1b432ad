"""`rank`: feature-map rank with a reconstruction-error stop."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from secateur.allocate import Target, in_proportion
from secateur.calibration import Calibration
from secateur.errors import BudgetError
from secateur.graph import Group, Selection
from secateur.importance.feature_maps import Reconstruction, ranks_and_energies
from secateur.methods.job import Job
from secateur.methods.recipe import Recipe
from secateur.progress import track
from secateur.transforms import Plan

_THRESHOLDS = (1e-6, 1e2)
_BISECTIONS = 10


class _Scores(NamedTuple):
    ranks: np.ndarray
    importance: dict[Group, np.ndarray]
    reconstruction: Reconstruction


@dataclass(frozen=True, kw_only=True)
class Rank(Recipe):
    """Remove each layer's inputs, the lowest rank first, until its output's error reaches a threshold."""

    samples: int = 64
    """The most calibration samples to use."""
    threshold: float | None = None
    """The relative squared error at which the last layer stops. By default, the least within the budget."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("samples", self.samples >= 1, "at least 1")

    def score(self, job: Job) -> _Scores:
        calibration = Calibration(job.model, job.graph, job.splits.train[: self.samples])
        ranks, energies = ranks_and_energies(calibration)
        importance = {g: np.lexsort((energies[g.units], ranks[g.units])).argsort() for g in job.graph.groups}
        return _Scores(ranks, importance, Reconstruction(calibration))

    def allocate(self, job: Job, scores: _Scores, target: Target) -> Plan:
        under = partial(_widths_under, scores.reconstruction, scores.importance, target)
        if (threshold := self.threshold) is None:
            threshold, widths = _search(under, target)
        elif not target.is_met(widths := under(threshold)):
            raise BudgetError(
                f"rank: threshold {threshold:g} leaves {target.cost(widths):,.0f} {target.cost.unit}, "
                f"over the budget of {target.limit:,.0f}; raise it, or leave it to be searched"
            )
        selection = job.graph.best(scores.importance, widths)
        layers = _layers(scores.reconstruction, selection, scores.ranks)
        return Plan.keeping(job.graph, selection, error_threshold=threshold, layers=layers)


def _search(under: Callable[[float], np.ndarray], target: Target) -> tuple[float | None, np.ndarray]:
    """The lowest threshold that meets the target, if any does, and its removals scaled back to the target."""
    if target.is_met(target.cost.sizes):
        return 0.0, target.cost.sizes
    low, high = _THRESHOLDS
    found, narrow = None, target.narrowest
    for _ in track(range(_BISECTIONS), "Searching thresholds"):
        if target.is_met(widths := under(threshold := (low * high) ** 0.5)):
            high, found, narrow = threshold, threshold, widths
        else:
            low = threshold
    return found, in_proportion(target, list(target.cost.sizes - narrow))


def _widths_under(
    reconstruction: Reconstruction, importance: dict[Group, np.ndarray], target: Target, threshold: float
) -> np.ndarray:
    """Each group's width just before the error, with that of all earlier cuts, reaches its allowance.

    The allowance grows with depth to `threshold`. Otherwise the first layer would use it all up.
    """

    def error(group: Group, width: int) -> float:
        return reconstruction.error(group, group.best(importance[group], width))

    options, widths = dict(zip(target.graph.groups, target.options, strict=True)), {}
    for depth, group in enumerate(reconstruction.sweep(), 1):
        allowance = threshold * depth / len(options)
        crossing = bisect_left(options[group].tolist(), allowance, 1, key=partial(error, group))
        widths[group] = options[group][crossing - 1]
        reconstruction.settle(group, group.best(importance[group], widths[group]))
    return np.array([widths[group] for group in options], int)


def _layers(reconstruction: Reconstruction, selection: Selection, ranks: np.ndarray) -> list[dict[str, Any]]:
    layers = []
    for group in reconstruction.sweep():
        error = reconstruction.error(group, selection[group])
        layers.append({"group": group.name, "mean_rank": float(ranks[group.units].mean()), "error": error})
        reconstruction.settle(group, selection[group])
    return layers
