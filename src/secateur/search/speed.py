"""The budget `speedup`: allocate against a latency model, and correct it by timing real models."""

from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from secateur.allocate import Target, uniformly
from secateur.allocate.latency import LatencyModel, latency_model
from secateur.deploy import Timing
from secateur.errors import BudgetError
from secateur.progress import track
from secateur.search.base import Choice, Finished, Search
from secateur.transforms import Plan, Resize

_MARGIN = 1.015
"""Previews aim this far past the ratio, so that noise seldom sends the final plan back."""
_CLOSE_ENOUGH = 1.025
_NEAR_MISS = 1.03
_MULTIPLES = (32, 16, 8, 4, 1)
_MOST_PREVIEWS = 7
_MOST_ATTEMPTS = 4
_BRIEF_SECONDS = 0.5
_PREVIEW_SECONDS = 1.5
_FINAL_SECONDS = 3.0


class SpeedSearch(Search):
    """Speed does not depend on the weights' values, so it times drafts before it recovers a plan.

    The budget is then judged on the file that ships. Only if that falls short is another plan recovered.
    """

    def __post_init__(self) -> None:
        job, builder, self._progress = self.job, self.builder, self.job.checkpoints / "speed"
        self._uncut, self._handicap = None, 1.0
        if builder.uncut.precision != "float32":
            self._uncut = builder.time(builder.uncut, _FINAL_SECONDS)
            if self._uncut.after.speedup >= self.budget.amount:
                return
            # A draft is all integers, and the layers that have to stay in float slow the real thing.
            draft = builder.draft(job.model, job.example)
            self._handicap = max(1, builder.time(draft, _PREVIEW_SECONDS, builder.uncut).after.speedup)
        # Timings never repeat exactly, so a resumed run takes over the earlier ones.
        self._state = self._progress.load() or {}
        if not self._state:
            runtime = replace(builder.runtime, precision=builder.uncut.precision)
            self._state["latency_model"] = asdict(latency_model(runtime, builder.draft))
        model = LatencyModel(**self._state["latency_model"])
        target = Target.of(job.graph, job.freedom, model.cost)
        if "round_to" not in self._state:
            multiples = [self.round_to] if self.round_to else [n for n in _MULTIPLES if n <= model.multiple]
            self._state["round_to"], self._most = self._rounding(target, multiples)
        self._target = replace(target, round_to=self._state["round_to"])

    def without_cut(self) -> Choice | None:
        if self._uncut is None or self._uncut.after.speedup < self.budget.amount:
            return None
        return Choice(self.uncut(self.builder.uncut), {}, self._uncut)

    def choose(self, scores: Any) -> Choice:
        state, target, ratio = self._state, self._target, self.budget.amount
        if "limits" not in state:
            ends = (target.least, self._most), (target.limit, self._uncut.after.speedup if self._uncut else 1)
            limit, state["trials"] = search_limit(self._previewer(scores), *ends, ratio * _MARGIN)
            state["limits"] = [limit]
        for attempt in range(len(state["limits"]) - 1, _MOST_ATTEMPTS):
            self._progress.save(state)
            job, limit = self.job.within(f"attempt-{attempt}"), state["limits"][attempt]
            plan = self.method.allocate(job, scores, replace(target, limit=limit))
            if (speedup := state.pop("drafted", None) or self._drafted(plan, _FINAL_SECONDS)) >= ratio:
                self._progress.save(state | {"drafted": speedup})
                timing = self._judged(finished := self.finish(job, scores, plan))
                if (speedup := timing.after.speedup) >= ratio:
                    notes = {key: state[key] for key in ("round_to", "latency_model", "trials")}
                    return Choice(finished, notes, timing)
            shortfall = speedup / ratio / _MARGIN ** (2 + 2 * attempt)
            state["limits"].append(max(target.least, limit * shortfall))
        raise self._out_of_reach(speedup)

    def _judged(self, finished: Finished) -> Timing:
        """A near miss gets a longer timing, which is cheaper than another recovery."""
        timing = self.builder.time(finished.executable, _FINAL_SECONDS)
        if self.budget.amount / _NEAR_MISS < timing.after.speedup < self.budget.amount:
            return self.builder.time(finished.executable, 4 * _FINAL_SECONDS)
        return timing

    def _drafted(self, plan: Plan, seconds: float) -> float:
        model, example = plan.apply(self.job.model, share_uncut=True), plan[Resize](self.job.example)
        return self.builder.time(self.builder.draft(model, example), seconds).after.speedup / self._handicap

    def _previewer(self, scores: Any) -> Callable[[float], float]:
        timed: dict[Hashable, float] = {}

        def speedup_at(limit: float) -> float:
            target = replace(self._target, limit=limit)
            if self.method.slow_to_allocate:
                plan = self._shaped(target, uniformly(target), Resize())
            else:
                plan = self.method.allocate(self.job, scores, target)
            shapes = (x.shape for x in plan.apply(self.job.model, share_uncut=True).parameters())
            if (key := (plan[Resize], *shapes)) not in timed:
                timed[key] = self._drafted(plan, _PREVIEW_SECONDS)
            return timed[key]

        return speedup_at

    def _rounding(self, target: Target, multiples: list[int]) -> tuple[int, float]:
        """The first of `multiples` whose smallest model is fast enough, and that model's speed-up."""
        most, resize = 1.0, [Resize(), *target.smaller][-1]
        for multiple in multiples:
            rounded = replace(target, round_to=multiple).at(resize)
            most = max(most, self._drafted(self._shaped(rounded, rounded.cheapest, resize), _BRIEF_SECONDS))
            if most >= self.budget.amount * _MARGIN:
                return multiple, most
        raise self._out_of_reach(most / _MARGIN)

    def _shaped(self, target: Target, widths: np.ndarray, resize: Resize) -> Plan:
        return target.plan({group: group.units for group in self.job.graph.groups}, widths, resize)

    def _out_of_reach(self, most: float) -> BudgetError:
        return BudgetError(
            f"cannot make the model {self.budget.amount:g} times as fast in {self.builder.runtime}: "
            f"the most within reach is {np.floor(100 * most) / 100:.2f}"
        )


def search_limit(
    speedup_at: Callable[[float], float], fast: tuple[float, float], slow: tuple[float, float], aim: float
) -> tuple[float, list[dict[str, float]]]:
    """The highest limit that was seen to reach `aim`, and each trial. An end is a limit and its speed-up."""
    whole, trials = slow[0], list[dict[str, float]]()
    for _ in track(range(_MOST_PREVIEWS), "Timing candidates"):
        # Time is close to linear in the limit. The clip keeps a step in the curve from stalling the search.
        way = (1 / slow[1] - 1 / (aim * _CLOSE_ENOUGH**0.5)) / max(1 / slow[1] - 1 / fast[1], 1e-9)
        limit = slow[0] + float(np.clip(way, 0.03 + 0.06 * len(trials), 0.85)) * (fast[0] - slow[0])
        speedup = speedup_at(limit)
        trials.append({"share": limit / whole, "speedup": speedup})
        fast, slow = ((limit, speedup), slow) if speedup >= aim else (fast, (limit, speedup))
        if aim <= speedup <= aim * _CLOSE_ENOUGH or slow[0] - fast[0] < 0.003 * whole:
            break
    return fast[0], trials
