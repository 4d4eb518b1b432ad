"""`rank`: feature-map rank with a reconstruction-error stop."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from secateur.engine.allocation import Target
from secateur.engine.calibration import Calibration
from secateur.engine.maps import Reconstruction, ranks_and_energies
from secateur.errors import BudgetError
from secateur.graph import Group, Plan
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Recipe, Stage, in_proportion, keeping_best
from secateur.progress import track
from secateur.train import Checkpoints

_THRESHOLDS = (1e-6, 1e2)
_BISECTIONS = 10


@dataclass(frozen=True, kw_only=True)
class Rank(Recipe):
    """Remove each layer's inputs, the lowest rank first, until its output's error reaches a threshold."""

    name: ClassVar[str] = "rank"

    samples: int = 64
    """The most calibration samples to use."""
    threshold: float | None = None
    """The relative squared error at which the last layer stops. By default, the least within the budget."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("samples", self.samples >= 1, "at least 1")

    def study(self, job: Job) -> Pruner:
        groups, calibration = job.graph.groups, Calibration(job.model, job.graph, job.data[: self.samples])
        ranks, energies = ranks_and_energies(calibration)
        importance = {g: np.lexsort((energies[g.units], ranks[g.units])).argsort() for g in groups}
        reconstruction = Reconstruction(calibration)

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            under = partial(_widths_under, reconstruction, importance, target)
            if (threshold := self.threshold) is None:
                threshold, widths = _search(under, target)
            elif not target.is_met(widths := under(threshold)):
                raise BudgetError(
                    f"rank: threshold {threshold:g} leaves {target.cost(widths):,.0f} {target.cost.unit}, "
                    f"over the budget of {target.limit:,.0f}; raise it, or leave it to be searched"
                )
            plan = keeping_best(importance, widths)
            notes = {"error_threshold": threshold, "layers": _layers(reconstruction, plan, ranks)}
            return self.finish(job, self.cut(job, Stage.whole(job), plan), checkpoints, notes)

        return prune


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


def _layers(reconstruction: Reconstruction, plan: Plan, ranks: np.ndarray) -> list[dict[str, Any]]:
    layers = []
    for group in reconstruction.sweep():
        error = reconstruction.error(group, plan[group])
        layers.append({"group": group.name, "mean_rank": float(ranks[group.units].mean()), "error": error})
        reconstruction.settle(group, plan[group])
    return layers
