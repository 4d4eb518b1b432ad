"""The budget `speedup`: allocate against a latency model, and correct it by timing real models."""

from collections.abc import Callable, Hashable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from secateur.allocate import Target, uniformly
from secateur.allocate.latency import LatencyModel, latency_model
from secateur.backends import Latency, Timing
from secateur.errors import BudgetError
from secateur.progress import track
from secateur.search.base import Choice, Search
from secateur.transforms import Plan, RemoveBlocks, Transform, find_blocks

_MARGIN = 1.015
"""Previews aim this far past the ratio, so that noise seldom sends the final plan back."""
_CLOSE_ENOUGH = 1.025
_MOST_PREVIEWS = 7
_MOST_ATTEMPTS = 4
_PREVIEW_SECONDS = 1.5
_FINAL_SECONDS = 3.0


class SpeedSearch(Search):
    """Speed does not depend on the weights' values, so it times plans before any is recovered."""

    def __post_init__(self) -> None:
        job, self._progress = self.job, self.job.checkpoints / "speed"
        # Timings never repeat exactly, so a resumed run takes over the earlier ones.
        self._state = self._progress.load() or {
            "latency_model": asdict(latency_model(self.stopwatch.runtime))
        }
        model = LatencyModel(**self._state["latency_model"])
        blocks = find_blocks(job.model, job.graph, job.example) if self.method.removes_blocks else []
        target = Target(job.graph, model.cost(job.graph), 0, blocks=blocks)
        if "round_to" not in self._state:
            multiples = [n for n in (32, 16, 8, 4, 1) if n <= model.multiple]
            self._state["round_to"], self._most = self._rounding(
                target, [self.round_to] if self.round_to else multiples
            )
        self._target = replace(target, round_to=self._state["round_to"])

    def choose(self, scores: Any) -> Choice:
        state, target, ratio = self._state, self._target, self.budget.amount
        if "limits" not in state:
            span = target.least, target.cost.whole
            limit, state["trials"] = search_limit(self._previewer(scores), *span, self._most, ratio * _MARGIN)
            state["limits"] = [limit]
        for attempt in range(len(state["limits"]) - 1, _MOST_ATTEMPTS):
            self._progress.save(state)
            job, limit = self.job.within(f"attempt-{attempt}"), state["limits"][attempt]
            plan = self.method.allocate(job, scores, replace(target, limit=limit))
            timing = self._final_timing(scores, plan)
            if timing.after.speedup >= ratio:
                self._progress.save(state | {"latencies": [asdict(timing.before), asdict(timing.after)]})
                return Choice(
                    plan, {key: state[key] for key in ("round_to", "latency_model", "trials")}, timing
                )
            shortfall = timing.after.speedup / ratio / _MARGIN ** (2 + 2 * attempt)
            state["limits"].append(max(target.least, limit * shortfall))
        raise self._out_of_reach(timing.after.speedup)

    def _final_timing(self, scores: Any, plan: Plan) -> Timing:
        if "latencies" in self._state:
            return Timing(self.stopwatch.runtime, *(Latency(**x) for x in self._state["latencies"]))
        model = plan.apply(self.job.model)
        if self.job.graph.path.tape.dynamic:  # a detector's time does depend on how many boxes it finds
            self.method.reconstruct(self.job, scores, plan, model)
        return self.stopwatch(model, _FINAL_SECONDS)

    def _previewer(self, scores: Any) -> Callable[[float], float]:
        timed: dict[Hashable, float] = {}

        def speedup_at(limit: float) -> float:
            target, is_slow = replace(self._target, limit=limit), self.method.slow_to_allocate
            plan = (
                self._shaped(uniformly(target)) if is_slow else self.method.allocate(self.job, scores, target)
            )
            model = plan.apply(self.job.model, share_uncut=True)
            if (shapes := tuple((name, x.shape) for name, x in model.named_parameters())) not in timed:
                timed[shapes] = self.stopwatch(model, _PREVIEW_SECONDS).after.speedup
            return timed[shapes]

        return speedup_at

    def _rounding(self, target: Target, multiples: list[int]) -> tuple[int, float]:
        """The first of `multiples` whose smallest model is fast enough, and that model's speed-up."""
        most, blocks = 1.0, RemoveBlocks([block.name for block in target.blocks])
        for multiple in multiples:
            plan = self._shaped(replace(target, round_to=multiple).narrowest, blocks)
            smallest = plan.apply(self.job.model, share_uncut=True)
            if (most := max(most, self.stopwatch(smallest).after.speedup)) >= self.budget.amount * _MARGIN:
                return multiple, most
        raise self._out_of_reach(most / _MARGIN)

    def _shaped(self, widths: np.ndarray, *others: Transform) -> Plan:
        graph = self.job.graph
        return Plan.keeping(
            graph, graph.best({group: group.units for group in graph.groups}, widths), *others
        )

    def _out_of_reach(self, most: float) -> BudgetError:
        return BudgetError(
            f"cannot make the model {self.budget.amount:g} times as fast in {self.stopwatch.runtime}: "
            f"the most within reach is {np.floor(100 * most) / 100:.2f}"
        )


def search_limit(
    speedup_at: Callable[[float], float], least: float, whole: float, most: float, aim: float
) -> tuple[float, list[dict[str, float]]]:
    """The highest limit that was seen to reach `aim`, and each trial. The limit `least` gives `most`."""
    fast, slow, trials = (least, most), (whole, 1.0), list[dict[str, float]]()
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
