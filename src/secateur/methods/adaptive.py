"""`adaptive`: greedy per-layer rates under an accuracy guard."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from secateur import distributed
from secateur.engine.allocation import Target
from secateur.engine.filters import l1_norms
from secateur.errors import SecateurError
from secateur.graph.surgery import copy_of
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Recipe, Stage, briefly
from secateur.progress import track
from secateur.train import Checkpoints

log = logging.getLogger(__name__)

_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Adaptive(Recipe):
    """Cut each layer step by step, for as long as a step costs almost no accuracy."""

    name: ClassVar[str] = "adaptive"
    default_epochs: ClassVar[float] = 5
    needs_validation: ClassVar[bool] = True

    step: float = 0.1
    """The share of a layer's original channels that one step removes."""
    least_step: float = 0.025
    """A rejected step is halved, but not to less than this."""
    tolerance: float = 0.001
    """The accuracy that one step may lose, as a share: 0.001 is 0.1 points, or 0.1 of your own score."""
    score_limit: float = 0.5
    """Only channels whose L1 norm, scaled to 0..1 within the layer, is under this may go."""
    compensation_steps: int = 20
    """Training steps after each cut, before the accuracy is measured."""
    learning_rate: float = 0.001
    """Of those steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("step", "least_step", "tolerance", "score_limit"):
            self.require(setting, 0 < getattr(self, setting) <= 1, "above 0 and at most 1")
        self.require("learning_rate", self.learning_rate > 0, "positive")

    def check(self, job: Job) -> None:
        if job.metric is None and not (job.val is not None and job.val.labelled):
            raise SecateurError("adaptive needs labelled validation data: give `val`, or `evaluate`")

    def study(self, job: Job) -> Pruner:
        notes = self._caveat(job)
        start = _State(
            Stage.whole(job), _score(job, job.model), 100 * self.tolerance, self.score_limit, self.step
        )
        # Until a trial meets the target, the search is the same for any, so a deeper one can carry on.
        waypoints: list[tuple[Target, _State]] = []

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            target.require_reachable()
            passed = (state for earlier, state in waypoints if _is_on_the_way(earlier, target))
            search = _Search(
                self, job, target, max(passed, key=lambda state: len(state.steps), default=start)
            )
            state = search.run(checkpoints / "search")
            waypoints.append((target, search.waypoint))
            found = {"steps": state.steps, "relaxations": state.relaxations, "search_images": state.images}
            own = replace(state.stage, model=copy_of(state.stage.model))
            return self.finish(job, own, checkpoints, found | notes)

        return prune

    def _caveat(self, job: Job) -> dict[str, str]:
        needed = math.ceil(1 / self.tolerance)
        if job.metric is not None or job.val is None or len(job.val) >= needed:
            return {}
        caveat = (
            f"{len(job.val)} validation samples cannot resolve {100 * self.tolerance:g} points: "
            f"one sample is {100 / len(job.val):.2g} points, and it takes {needed}"
        )
        log.warning("adaptive: %s", caveat)
        return {"caveat": caveat}


@dataclass(frozen=True, eq=False)
class _State:
    """A trial cuts a copy, so to reject it is to keep the stage that is here."""

    stage: Stage
    score: float
    tolerance: float
    """In points."""
    score_limit: float
    step: float
    sweep: int = 1
    layer: int = 0
    images: int = 0
    steps: list[dict[str, Any]] = field(default_factory=list)
    relaxations: list[dict[str, Any]] = field(default_factory=list)


class _Search:
    def __init__(self, method: Adaptive, job: Job, target: Target, start: _State) -> None:
        self.method, self.job, self.target = method, job, target
        self.waypoint = start
        """The last state that owed nothing to the target."""
        self._target_mattered = False

    def run(self, checkpoints: Checkpoints) -> _State:
        state, layers = self.waypoint, len(self.target.options)
        if saved := checkpoints.load():
            state = _State(**saved | {"stage": Stage.restored(self.job, saved["stage"])})
            self._target_mattered = True
        while not self._is_done(state):
            for layer in track(range(state.layer, layers), f"Sweep {state.sweep}"):
                while state.layer == layer and not self._is_done(state):
                    state = self._trial(state)
                    if not self._target_mattered:
                        self.waypoint = state
                    if checkpoints.due or self._is_done(state):
                        checkpoints.save(vars(state) | {"stage": state.stage.state()})
            if not self._is_done(state):
                state = self._next_sweep(state)
        return state

    def _is_done(self, state: _State) -> bool:
        return self.target.is_met(state.stage.widths)

    def _trial(self, state: _State) -> _State:
        method, stage = self.method, state.stage
        group, next_layer = stage.graph.groups[state.layer], {"layer": state.layer + 1, "step": method.step}
        norms = distributed.agreed(l1_norms(stage.model, stage.graph, group))
        scores = (norms - norms.min()) / max(np.ptp(norms), 1e-30)
        width = self._width(state, scores[group.removal_order(scores)], state.step)
        if width is None:
            return replace(state, **next_layer)  # type: ignore[arg-type]

        turn, settings = len(state.steps), briefly(self.job, method.compensation_steps, method.learning_rate)
        trial = method.cut(self.job, stage, {group: group.best(scores, width)})
        images = method.train(self.job, trial, settings, turn=turn).images
        score = _score(self.job, trial.model)
        accepted = state.score - score <= state.tolerance + _ROUNDING
        record = {
            "sweep": state.sweep,
            "group": group.name,
            "removed": group.size - width,
            "width": width,
            "score": score,
            "drop": state.score - score,
            "tolerance": state.tolerance,
            "accepted": accepted,
        }
        state = replace(state, steps=[*state.steps, record], images=state.images + images)
        if accepted:
            return replace(state, stage=trial, score=score)
        step = state.step / 2
        while step >= method.least_step - _ROUNDING:  # halve until the step is really a smaller one
            if self._width(state, scores[group.removal_order(scores)], step) != width:
                return replace(state, step=step)
            step /= 2
        return replace(state, **next_layer)  # type: ignore[arg-type]

    def _width(self, state: _State, scores: np.ndarray, step: float) -> int | None:
        """Where a step would take this layer, if anywhere. `scores` are in the order of removal."""
        widths, options = state.stage.widths, self.target.options[state.layer]
        removals = widths[state.layer] - options[options < widths[state.layer]]
        removals = removals[np.maximum.accumulate(scores)[removals - 1] < state.score_limit]
        if not len(removals) or self.target.cost.slopes(widths)[state.layer] <= 0:
            return None
        for removed in removals[removals <= max(removals[0], round(step * options[0]))]:
            widths[state.layer] = len(scores) - removed
            if self.target.is_met(widths):  # the last step goes no further than it must
                self._target_mattered = True
                break
        return int(widths[state.layer])

    def _next_sweep(self, state: _State) -> _State:
        tried = [step for step in state.steps if step["sweep"] == state.sweep]
        fresh = replace(state, sweep=state.sweep + 1, layer=0)
        if any(step["accepted"] for step in tried):
            return fresh
        if tried:
            # Doubling alone could spend whole sweeps on steps that are known to fail.
            tolerance = max(2 * state.tolerance, min(step["drop"] for step in tried))
            fresh, change = replace(fresh, tolerance=tolerance), {"setting": "tolerance", "value": tolerance}
        else:
            limit = 2 * state.score_limit
            fresh, change = replace(fresh, score_limit=limit), {"setting": "score_limit", "value": limit}
        return replace(fresh, relaxations=[*state.relaxations, {"after_sweep": state.sweep, **change}])


def _score(job: Job, model: Any) -> float:
    if not math.isfinite(score := distributed.agreed(job.score(model))):
        raise SecateurError(f"`evaluate` gave {score}, which cannot be compared")
    return score


def _is_on_the_way(earlier: Target, target: Target) -> bool:
    same_widths = all(map(np.array_equal, earlier.options, target.options))
    return same_widths and earlier.cost.unit == target.cost.unit and target.limit <= earlier.limit
