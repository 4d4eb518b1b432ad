"""`rank`: feature-map rank with a reconstruction-error stop."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

import numpy as np

from secateur.engine.allocation import Target
from secateur.engine.calibration import Calibration
from secateur.engine.maps import Reconstruction, ranks_and_energies
from secateur.graph import Group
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("samples", self.samples >= 1, "at least 1")

    def study(self, job: Job) -> Pruner:
        groups, calibration = job.graph.groups, Calibration(job.model, job.graph, job.data[: self.samples])
        ranks, energies = ranks_and_energies(calibration)
        importance = {g: np.lexsort((energies[g.units], ranks[g.units])).argsort() for g in groups}
        errors = _Errors(calibration, importance)

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            threshold, widths = _search(errors, target)
            plan = keeping_best(importance, in_proportion(target, list(target.cost.sizes - widths)))
            layers = [
                {
                    "group": group.name,
                    "mean_rank": float(ranks[group.units].mean()),
                    "error": errors.at(group, len(plan[group])),
                }
                for group in errors.sweep()
            ]
            notes = {"error_threshold": threshold, "layers": layers}
            return self.finish(job, self.cut(job, Stage.whole(job), plan), checkpoints, notes)

        return prune


class _Errors:
    """The layers go from output to input, so each is judged on uncut inputs, whatever the threshold.

    In the other order, the first layers would use up the allowance of all that follow.
    """

    def __init__(self, calibration: Calibration, importance: dict[Group, np.ndarray]) -> None:
        reconstruction = Reconstruction(calibration)
        self.sweep = reconstruction.sweep
        self.at = cache(lambda g, width: reconstruction.error(g, g.best(importance[g], width)))


def _search(errors: _Errors, target: Target) -> tuple[float | None, np.ndarray]:
    """The lowest threshold that meets the target, if any does, and its widths."""
    if target.is_met(target.cost.sizes):
        return 0.0, target.cost.sizes
    low, high = _THRESHOLDS
    found: tuple[float | None, np.ndarray] = None, target.narrowest
    for _ in track(range(_BISECTIONS), "Searching thresholds"):
        threshold = (low * high) ** 0.5
        widths = _widths_under(threshold, errors, target)
        if target.is_met(widths):
            high, found = threshold, (threshold, widths)
        else:
            low = threshold
    return found


def _widths_under(threshold: float, errors: _Errors, target: Target) -> np.ndarray:
    """Each group's width just before its error reaches `threshold`."""
    options, widths = dict(zip(target.graph.groups, target.options, strict=True)), {}
    for group in errors.sweep():
        crossing = bisect_left(options[group].tolist(), threshold, 1, key=partial(errors.at, group))
        widths[group] = options[group][crossing - 1]
    return np.array([widths[group] for group in options])
