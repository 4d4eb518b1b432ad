"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import nn

from secateur.allocate import ParetoFront, Target
from secateur.calibration import DEFAULTS, Calibration, EngineConfig, Statistics, collect_curvature
from secateur.data.splits import CALIBRATION_SAMPLES
from secateur.graph import Group
from secateur.importance import Importance, OptimalBrainSurgeon
from secateur.importance.damage import damage_curves, lasting_shares, uncorrelated_terms
from secateur.methods.base import Method, Notes
from secateur.methods.job import Job
from secateur.reconstruct import refit
from secateur.settings import Settings
from secateur.transforms import Plan, RemoveBlocks

_CURVE_POINTS = 33


@dataclass(frozen=True, eq=False)
class _Scores:
    calibration: Calibration
    statistics: Statistics
    importance: dict[Group, np.ndarray]
    damage: list[np.ndarray]
    fronts: dict[Hashable, ParetoFront] = field(default_factory=dict)
    """One serves all the targets that differ only in their limit."""


@dataclass(frozen=True)
class Auto(Method, Settings):
    removes_blocks: ClassVar[bool] = True

    samples: int = CALIBRATION_SAMPLES
    """The most calibration samples to use."""
    importance: Importance = field(default_factory=OptimalBrainSurgeon)
    config: EngineConfig = DEFAULTS

    def __post_init__(self) -> None:
        self.require("samples", self.samples >= 1, "at least 1")
        self.require("importance", isinstance(self.importance, Importance), "an instance of an Importance")

    def score(self, job: Job) -> _Scores:
        graph, config, samples = job.graph, self.config, job.splits.distilled[: self.samples]
        calibration = Calibration(job.model, graph, samples, config)
        held_out = min(config.damage_samples, -(-len(samples) // 3))
        fitted = samples[: max(1, min(config.statistics_samples, len(samples) - held_out))]
        statistics, curvatures = collect_curvature(calibration, job.task, fitted)
        importance = self.importance.of_groups(job.model, graph, curvatures, config)
        terms = uncorrelated_terms(graph, curvatures, [g.removal_order(x) for g, x in importance.items()])
        del curvatures  # their matrices are large
        curves = damage_curves(calibration, job.task, samples[-held_out:], statistics, terms)
        damage = [
            x * share for x, share in zip(curves, lasting_shares(graph, config.lasting_share), strict=True)
        ]
        return _Scores(calibration, statistics, importance, damage)

    def allocate(self, job: Job, scores: _Scores, target: Target) -> Plan:
        choices = target.cost, target.round_to, target.graded, *target.blocks
        if choices not in scores.fronts:
            scores.fronts[choices] = ParetoFront(target, scores.damage, self.config)
        widths, blocks = scores.fronts[choices].under(target.limit)
        return Plan.keeping(
            job.graph,
            job.graph.best(scores.importance, widths),
            RemoveBlocks([block.name for block in blocks]),
            calibration_samples=len(scores.calibration.samples),
            damage={g.name: _points(curve) for g, curve in zip(job.graph.groups, scores.damage, strict=True)},
        )

    def reconstruct(self, job: Job, scores: _Scores, plan: Plan, model: nn.Module) -> None:
        refit(scores.calibration, plan, model, scores.statistics)


def _points(curve: np.ndarray) -> Notes:
    removed = np.unique(np.linspace(0, len(curve) - 1, _CURVE_POINTS).round().astype(int))
    return {"removed": removed.tolist(), "damage": [float(f"{x:.3g}") for x in curve[removed]]}
