"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from torch import nn

from secateur.allocate import ParetoFront, Target
from secateur.budget import FREEDOMS
from secateur.calibration import (
    DEFAULTS,
    Calibration,
    EngineConfig,
    KroneckerFactors,
    Statistics,
    collect_curvature,
)
from secateur.data.splits import CALIBRATION_SAMPLES
from secateur.graph import Group
from secateur.importance import Importance, OptimalBrainSurgeon
from secateur.importance.damage import damage_curves, lasting_shares, uncorrelated_terms
from secateur.importance.ranks import RankDamage
from secateur.importance.resolution import ResolutionDamage
from secateur.methods.base import Method, Notes
from secateur.methods.job import Job
from secateur.progress import track
from secateur.reconstruct import refit
from secateur.settings import Settings
from secateur.transforms import Plan, Resize

_CURVE_POINTS = 33


@dataclass(frozen=True, eq=False)
class _Scores:
    calibration: Calibration
    statistics: Statistics
    importance: dict[Group, np.ndarray]
    damage: list[np.ndarray]
    """Of each group, then of each rank."""
    factors: list[KroneckerFactors]
    resolution: ResolutionDamage
    fronts: dict[Hashable, ParetoFront] = field(default_factory=dict)
    """One serves all the targets that differ only in their limit."""


@dataclass(frozen=True)
class Auto(Method, Settings):
    freedoms: ClassVar = FREEDOMS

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
        factors = [KroneckerFactors(layer, calibration) for layer in job.freedom.factors]
        watchers = {x.result: x.watch for x in factors}
        statistics, curvatures = collect_curvature(calibration, job.task, fitted, watchers)
        importance = self.importance.of_groups(job.model, graph, curvatures, config)
        terms = uncorrelated_terms(graph, curvatures, [g.removal_order(x) for g, x in importance.items()])
        del curvatures  # their matrices are large
        ranks = {x.result: RankDamage(x) for x in track(factors, "Ordering ranks")}
        watchers = {value: x.watch for value, x in ranks.items()}
        curves = damage_curves(calibration, job.task, samples[-held_out:], statistics, terms, watchers)
        curves += [x.curve() for x in ranks.values()]
        shares = lasting_shares(graph, config.lasting_share, job.freedom.factors)
        damage = [curve * share for curve, share in zip(curves, shares, strict=True)]
        resolution = ResolutionDamage(calibration, job.task, samples[: config.resolution_samples])
        return _Scores(calibration, statistics, importance, damage, factors, resolution)

    def allocate(self, job: Job, scores: _Scores, target: Target) -> Plan:
        target.require_reachable()
        found: list[tuple[float, Resize, np.ndarray]] = []
        for resize in (x for x in (Resize(), *target.smaller) if target.at(x).least <= target.limit):
            shrinking = self.config.resolution_weight * scores.resolution(resize)
            if found and shrinking > min(x[0] for x in found):
                break
            damage, widths = self._front(scores, target.at(resize)).under(target.limit)
            found.append((shrinking + damage, resize, widths))
        _, resize, widths = min(found, key=lambda x: x[0])
        curves = {group.name: _points(x) for group, x in zip(job.graph.groups, scores.damage, strict=False)}
        notes = {"calibration_samples": len(scores.calibration.samples), "damage": curves}
        if target.smaller:
            notes["input_sizes"] = [{"size": x.size or "whole", "damage": total} for total, x, _ in found]
        return target.plan(scores.importance, widths, resize, **notes)

    def reconstruct(self, job: Job, scores: _Scores, plan: Plan, model: nn.Module) -> None:
        """With a smaller input, the original runs at that size too: its full-size maps are worse targets."""
        calibration, resize = scores.calibration, plan[Resize]
        if resize.size:
            samples = calibration.samples.mapped(resize)
            calibration = Calibration(job.model, job.freedom.sizes[resize], samples, self.config)
        refit(calibration, plan, model, scores.statistics, scores.factors)

    def _front(self, scores: _Scores, target: Target) -> ParetoFront:
        choices = target.cost, target.round_to, target.graded, *target.blocks
        if choices not in scores.fronts:
            scores.fronts[choices] = ParetoFront(target, scores.damage, self.config)
        return scores.fronts[choices]


def _points(curve: np.ndarray) -> Notes:
    removed = np.unique(np.linspace(0, len(curve) - 1, _CURVE_POINTS).round().astype(int))
    return {"removed": removed.tolist(), "damage": [float(f"{x:.3g}") for x in curve[removed]]}
