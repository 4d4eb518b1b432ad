"""`adaptive`'s search: sweep the layers, and keep each step that loses no more than the tolerance."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from secateur.allocate import Target
from secateur.calibration import Calibration
from secateur.graph import Group, Selection
from secateur.methods.job import Job
from secateur.methods.recipe import PartialCut
from secateur.progress import track
from secateur.reconstruct import Compensator
from secateur.tasks.scoring import ROUNDING, Scored
from secateur.train import Checkpoints

if TYPE_CHECKING:
    from secateur.methods.adaptive import Adaptive

_SWEEP_SHARE = 0.15
"""A sweep goes on, by its cheapest steps, until it has removed this share of the original cost."""
_SWEEP_DROP = 0.1
"""Or until it has lost this share of its score. Compensation's errors pile up until the next refit."""
_WORTH_RETRYING = 2
"""Times the cheapest rejected step's price. A dearer step could pass only by luck."""
_FOR_STATISTICS = 512


@dataclass(frozen=True, eq=False)
class Progress:
    """A trial cuts a copy, so to reject it is to keep what is here."""

    base: PartialCut
    """The model that trials cut: as the sweep began, or as the last accepted trial trained it."""
    widths: list[int]
    sweep: int
    sweep_cost: float
    shares: dict[int, float] = field(default_factory=dict)
    """The step of each layer that has had it halved."""
    prices: dict[int, float] = field(default_factory=dict)
    """The harm for each unit of cost saved, in each layer whose smallest step was rejected."""
    images: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    relaxations: list[dict[str, Any]] = field(default_factory=list)


@dataclass(eq=False)
class GreedySearch:
    method: Adaptive
    job: Job
    scores: dict[Group, np.ndarray]
    options: list[list[int]]
    target: Target
    waypoint: Progress = field(init=False)
    """The last progress that owed nothing to the target."""
    _target_mattered = False

    @property
    def compensates(self) -> bool:
        """In closed form, as opposed to by training."""
        return self.method.repair and not self.method.steps_per_trial

    def run(self, start: Progress | None, checkpoints: Checkpoints) -> Progress:
        widths = [widths[0] for widths in self.options]
        self.waypoint = now = start or Progress(self._afresh(widths), widths, 1, self._cost(widths))
        if saved := checkpoints.load():
            now = Progress(**saved | {"base": PartialCut.restored(self.job, saved["base"])})
            self._target_mattered = True
        self._begin(now)
        milestones = np.linspace(self._cost(now.widths), self.target.limit, 100)
        for milestone in track(milestones, "Searching rates"):
            while self._cost(now.widths) > milestone and not self._is_met(now.widths):
                layer = self._next_layer(now)
                now = self._next_sweep(now) if layer is None else self._trial(now, layer)
                if not self._target_mattered:
                    self.waypoint = now
                if checkpoints.due or self._is_met(now.widths):
                    checkpoints.save(vars(now) | {"base": now.base.state()})
        return now

    def _afresh(self, widths: list[int]) -> PartialCut:
        """One repair of the whole cut, against the original, also mends what compensation has left."""
        return self.method.cut_further(
            self.job, PartialCut.whole(self.job), self.job.graph.best(self.scores, widths)
        )

    def _begin(self, now: Progress) -> None:
        model = now.base.model
        if self.compensates:
            samples = self.job.splits.calibration[:_FOR_STATISTICS]
            self._compensated = Compensator(Calibration(model, now.base.graph, samples))
            model = self._compensated(self._selection(now.base, now.widths))
        like = now.base.model if self.compensates else self.job.model
        self._scorer = self.job.task.scorer(self.job.splits.steering, self.job.model, like)
        self._current = self._scorer(model)

    def _next_sweep(self, now: Progress) -> Progress:
        near = _WORTH_RETRYING * min(now.prices.values())
        prices = {layer: price for layer, price in now.prices.items() if price > near}
        now = replace(now, sweep=now.sweep + 1, sweep_cost=self._cost(now.widths), prices=prices)
        if self.compensates:
            self._begin(now := replace(now, base=self._afresh(now.widths)))
        return now

    def _next_layer(self, now: Progress) -> int | None:
        """The first that is not known to fail, else the cheapest. None ends the sweep."""
        slopes = self.target.cost.slopes(np.array(now.widths))
        layers = [i for i, widths in enumerate(self.options) if widths[-1] < now.widths[i] and slopes[i] > 0]
        if untried := [layer for layer in layers if layer not in now.prices]:
            return untried[0]
        return None if self._ends_sweep(now) else min(layers, key=now.prices.__getitem__)

    def _ends_sweep(self, now: Progress) -> bool:
        first = next((step for step in now.steps if step["sweep"] == now.sweep), None)
        opening = first["score"] + first["drop"] if first else self._current.score
        if self.compensates and opening - self._current.score > _SWEEP_DROP * abs(opening):
            return True
        return now.sweep_cost - self._cost(now.widths) >= _SWEEP_SHARE * self.target.cost.whole

    def _trial(self, now: Progress, layer: int) -> Progress:
        is_widened, tolerance = layer in now.prices, 100 * self.method.tolerance
        widths = self._stepped(now, layer, now.shares.get(layer, self.method.step))
        base, model, images = self._attempt(now, widths)
        trial = self._scorer(model, self._current, math.inf if is_widened else tolerance)
        now = replace(now, images=now.images + images)
        if not is_widened and self._current.score - trial.score > tolerance + ROUNDING:
            rejected = self._rejected(now, layer, widths, trial)
            if layer not in rejected.prices or self._next_layer(rejected) != layer:
                return self._recorded(rejected, layer, widths, trial, accepted=False)
            # It is the cheapest rejected step, so it is taken after all, and needs its full score.
            trial = self._scorer(model, self._current)
        now = self._recorded(now, layer, widths, trial, accepted=True)
        if (drop := self._current.score - trial.score) > tolerance + ROUNDING:
            relaxation = {"step": len(now.steps), "setting": "tolerance", "value": drop}
            now = replace(now, relaxations=[*now.relaxations, relaxation])
        self._current = trial
        prices = {other: price for other, price in now.prices.items() if other != layer}
        return replace(now, base=base, widths=widths, prices=prices)

    def _attempt(self, now: Progress, widths: list[int]) -> tuple[PartialCut, nn.Module, int]:
        """What later trials would cut, the compensated model, and the images that it has trained on."""
        if self.compensates:
            return now.base, self._compensated(self._selection(now.base, widths)), 0
        images = self.method.train_briefly(
            self.job,
            base := self._untrained(now, widths),
            len(now.steps),
            steps=self.method.steps_per_trial,
            learning_rate=self.method.learning_rate,
            constant_rate=True,
            keep_statistics=True,  # else the drop would be mostly their drift, and not the cut's
        )
        return base, base.model, images

    def _untrained(self, now: Progress, widths: list[int]) -> PartialCut:
        return self.method.cut_further(self.job, now.base, self._selection(now.base, widths))

    def _rejected(self, now: Progress, layer: int, widths: list[int], trial: Scored) -> Progress:
        """Halve the layer's step or, if it is the smallest, put a price on it."""
        share = now.shares.get(layer, self.method.step)
        while (share := share / 2) >= self.method.least_step - ROUNDING:
            if self._stepped(now, layer, share) != widths:  # it is really a smaller one
                return replace(now, shares=now.shares | {layer: share})
        if self.method.steps_per_trial:  # training moves the outputs further than a small cut does
            trial = self._scorer(self._untrained(now, widths).model, self._current, -math.inf)
        price = trial.harm / max(self._cost(now.widths) - self._cost(widths), ROUNDING)
        return replace(now, prices=now.prices | {layer: price})

    def _recorded(
        self, now: Progress, layer: int, widths: list[int], trial: Scored, *, accepted: bool
    ) -> Progress:
        record = {
            "sweep": now.sweep,
            "group": self.job.graph.groups[layer].name,
            "removed": now.widths[layer] - widths[layer],
            "width": widths[layer],
            "score": trial.score,
            "drop": self._current.score - trial.score,
            "accepted": accepted,
        }
        return replace(now, steps=[*now.steps, record])

    def _stepped(self, now: Progress, layer: int, share: float) -> list[int]:
        widths, lower = list(now.widths), [x for x in self.options[layer] if x < now.widths[layer]]
        lowest = min(lower[0], widths[layer] - round(share * self.job.graph.groups[layer].size))
        for widths[layer] in (width for width in lower if width >= lowest):
            if self._is_met(widths):  # the last step goes no further than it must
                self._target_mattered = True
                break
        return widths

    def _selection(self, base: PartialCut, widths: list[int]) -> Selection:
        kept = self.job.graph.best(self.scores, widths).values()
        return {
            g: np.searchsorted(old, new)
            for g, old, new in zip(base.graph.groups, base.kept, kept, strict=True)
        }

    def _cost(self, widths: list[int]) -> float:
        return self.target.cost(np.array(widths))

    def _is_met(self, widths: list[int]) -> bool:
        return self.target.is_met(np.array(widths))
