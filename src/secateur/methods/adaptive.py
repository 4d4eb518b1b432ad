"""`adaptive`: greedy per-layer rates under an accuracy guard."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from secateur.allocate import Target
from secateur.errors import BudgetError, SecateurError
from secateur.graph import Group
from secateur.importance import L1Norm
from secateur.methods.greedy import GreedySearch, Progress
from secateur.methods.job import Job
from secateur.methods.recipe import Recipe
from secateur.transforms import Plan

log = logging.getLogger(__name__)

_COMPENSATION_STEPS = 20


@dataclass(frozen=True, eq=False)
class _Scores:
    importance: dict[Group, np.ndarray]
    caveat: dict[str, str]
    waypoints: list[tuple[Target, list[list[int]], Progress]] = field(default_factory=list)
    """Until a trial meets the target, the search is the same for any, so a deeper one can carry on."""


@dataclass(frozen=True, kw_only=True)
class Adaptive(Recipe):
    """Cut each layer step by step, for as long as a step costs almost no accuracy."""

    default_epochs: ClassVar[float] = 5
    slow_to_allocate: ClassVar[bool] = True
    needs_validation: ClassVar[bool] = True

    step: float = 0.1
    """The share of a layer's original channels that one step removes."""
    least_step: float = 0.025
    """A rejected step is halved, but not to less than this."""
    tolerance: float = 0.001
    """The accuracy that one step may lose, as a share: 0.001 is 0.1 points, or 0.1 of your own score."""
    score_limit: float = 0.9
    """Only channels whose L1 norm, scaled to 0..1 within the original layer, is under this may go."""
    rates: dict[str, float] = field(default_factory=dict)
    """The share of its channels that each of these layers loses. The search sets the other layers'."""
    compensation_steps: int | None = None
    """Training steps after each cut, before the accuracy is measured. By default 0 with `repair`, else 20."""
    learning_rate: float = 0.001
    """Of those steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("step", "least_step", "tolerance", "score_limit"):
            self.require(setting, 0 < getattr(self, setting) <= 1, "above 0 and at most 1")
        self.require("learning_rate", self.learning_rate > 0, "positive")
        shares = self.rates.values() if isinstance(self.rates, dict) else [None]
        are_shares = all(isinstance(x, int | float) and 0 <= x < 1 for x in shares)
        self.require("rates", are_shares, "a dict from layer names to shares of 0 or more and under 1")

    @property
    def steps_per_trial(self) -> int:
        default = 0 if self.repair else _COMPENSATION_STEPS
        return default if self.compensation_steps is None else self.compensation_steps

    def check(self, job: Job) -> None:
        if job.task.user_metric is None and job.splits.steering is None:
            raise SecateurError("adaptive needs labelled validation data: give `val`, or `evaluate`")
        names = [group.name for group in job.graph.groups]
        if unknown := [name for name in self.rates if name not in names]:
            raise SecateurError(f"adaptive: rates names {unknown[0]!r}; the layers are {', '.join(names)}")

    def score(self, job: Job) -> _Scores:
        norms = L1Norm().of_groups(job.model, job.graph)
        return _Scores(
            {g: (x - x.min()) / max(np.ptp(x), 1e-30) for g, x in norms.items()}, self._caveat(job)
        )

    def allocate(self, job: Job, scores: _Scores, target: Target) -> Plan:
        options, limit = self._options(target, scores.importance)
        passed = [
            progress
            for earlier, its_options, progress in scores.waypoints
            if (its_options, earlier.cost.unit) == (options, target.cost.unit)
            and target.limit <= earlier.limit
        ]
        search = GreedySearch(self, job, scores.importance, options, target)
        found = search.run(max(passed, key=lambda x: len(x.steps), default=None), job.checkpoints / "search")
        scores.waypoints.append((target, options, search.waypoint))
        raised = [{"step": 0, "setting": "score_limit", "value": limit}] * (limit > self.score_limit)
        notes = {
            "steps": found.steps,
            "relaxations": raised + found.relaxations,
            "search_images": found.images,
        }
        plan = Plan.keeping(
            job.graph, job.graph.best(scores.importance, found.widths), **notes, **scores.caveat
        )
        return plan if search.compensates else replace(plan, trained=found.base.model)

    def _options(self, target: Target, scores: dict[Group, np.ndarray]) -> tuple[list[list[int]], float]:
        """Each layer's allowed widths, and the score limit: doubled if the target is out of its reach."""
        target.require_reachable()

        def allowed(group: Group, widths: np.ndarray, limit: float) -> list[int]:
            if group.name in self.rates:
                return [int(widths[np.abs(widths - (1 - self.rates[group.name]) * group.size).argmin()])]
            highest = np.maximum.accumulate([0, *scores[group][group.removal_order(scores[group])]])
            return widths[highest[group.size - widths] < limit].tolist()

        limit = self.score_limit
        while True:
            options = [allowed(*layer, limit) for layer in zip(scores, target.options, strict=True)]
            narrowest = np.array([widths[-1] for widths in options], int)
            if target.is_met(narrowest):
                return options, limit
            if limit > 1:
                raise BudgetError(
                    f"cannot get down to {target.limit:,.0f} {target.cost.unit}: with adaptive's `rates`, "
                    f"the smallest model has {target.cost(narrowest):,.0f}"
                )
            limit *= 2

    def _caveat(self, job: Job) -> dict[str, str]:
        needed, val = math.ceil(1 / self.tolerance), job.splits.steering
        if job.task.user_metric is not None or val is None or len(val) >= needed:
            return {}
        caveat = (
            f"{len(val)} validation samples cannot resolve {100 * self.tolerance:g} points: "
            f"one sample is {100 / len(val):.2g} points, and it takes {needed}"
        )
        log.warning("adaptive: %s", caveat)
        return {"caveat": caveat}
