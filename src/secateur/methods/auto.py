"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod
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
from secateur.calibration.views import View, views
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
from secateur.transforms.resolution import input_size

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
        config, samples = self.config, job.splits.distilled[: self.samples]
        whole = Calibration(job.model, job.graph, samples, config, self._views(job, len(samples)))
        resolution = ResolutionDamage(whole, job.task, whole.samples[: config.resolution_samples])
        calibration = _at(job, whole, self._scoring_size(job, resolution))
        graph, samples = calibration.graph, calibration.samples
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
        for_detector = config.detector_rank_weight, config.detector_lasting_share
        weight, lasting = for_detector if job.task.is_sparse else (1, config.lasting_share)
        curves += [weight * x.curve() for x in ranks.values()]
        shares = lasting_shares(graph, lasting, job.freedom.factors)
        damage = [curve * share for curve, share in zip(curves, shares, strict=True)]
        return _Scores(whole, statistics, importance, damage, factors, resolution)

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
        calibration, focus = (
            _at(job, scores.calibration, plan[Resize]),
            job.task if job.task.is_sparse else None,
        )
        refit(calibration, plan, model, scores.statistics, scores.factors, focus)

    def _views(self, job: Job, count: int) -> list[View]:
        """Objects are sparse, so few images show a detector little of what matters."""
        is_short = job.task.is_sparse and input_size(job.example) and not job.graph.path.tape.dynamic
        return views(max(0, self.config.detector_samples // count - 1) if is_short else 0)

    def _scoring_size(self, job: Job, damage: ResolutionDamage) -> Resize:
        """Where the input may shrink, half of its pixels show the channels' worth in half the time."""
        sizes, whole = job.freedom.sizes, input_size(job.example)
        halves = [x for x in sizes if x.size and whole and 2 * prod(x.size) >= prod(whole)]
        return halves[-1] if halves and damage(halves[-1]) <= self.config.scoring_damage else Resize()

    def _front(self, scores: _Scores, target: Target) -> ParetoFront:
        choices = target.cost, target.round_to, target.graded, *target.blocks
        if choices not in scores.fronts:
            scores.fronts[choices] = ParetoFront(target, scores.damage, self.config)
        return scores.fronts[choices]


def _at(job: Job, whole: Calibration, resize: Resize) -> Calibration:
    if not resize.size:
        return whole
    graph, samples = job.freedom.sizes[resize], whole.samples.mapped(resize)
    return Calibration(job.model, graph, samples, whole.config, whole.views[1:])


def _points(curve: np.ndarray) -> Notes:
    removed = np.unique(np.linspace(0, len(curve) - 1, _CURVE_POINTS).round().astype(int))
    return {"removed": removed.tolist(), "damage": [float(f"{x:.3g}") for x in curve[removed]]}
