"""The budget `speedup`: allocate against a latency model, and correct it by timing real models."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np
from torch import nn

from secateur.budget import Budget
from secateur.engine.allocation import Target, uniformly
from secateur.engine.blocks import find_blocks
from secateur.errors import BudgetError
from secateur.goals.latency import LatencyModel, latency_model
from secateur.goals.outcome import Outcome
from secateur.goals.stopwatch import Stopwatch
from secateur.graph import apply_cut
from secateur.methods import Job, Method
from secateur.methods.base import Pruner, Sketcher
from secateur.methods.recipe import keeping_best
from secateur.progress import track

_MARGIN = 1.015
"""Sketches aim this far past the ratio, so that noise seldom sends a finished model back."""
_CLOSE_ENOUGH = 1.025
_MOST_SKETCHES = 7
_MOST_ATTEMPTS = 4
_SKETCH_SECONDS = 1.5
_FINAL_SECONDS = 3.0


def meet_speed(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Outcome:
    """Speed does not depend on the weights' values, so the search times cuts that are not repaired."""
    ratio, progress = budget.amount, job.checkpoints / "speed"
    # Timings never repeat exactly, so a resumed run takes over the earlier ones.
    state: dict[str, Any] = progress.load() or {
        "model": asdict(latency_model(stopwatch.runtime)),
        "limits": [],
    }
    model = LatencyModel(**state["model"])
    blocks = find_blocks(job.model, job.graph, job.example) if method.removes_blocks else []
    target = Target(job.graph, model.cost(job.graph), 0, blocks=blocks)
    if not state["limits"]:
        multiples = [round_to] if round_to else [n for n in (32, 16, 8, 4, 1) if n <= model.multiple]
        state["round_to"], most = _rounding(job, target, multiples, ratio, stopwatch)
    target = replace(target, round_to=state["round_to"])
    prune = method.study(job)
    if not state["limits"]:
        speedup_at = sketch_timer(job, prune, target, stopwatch)
        limit, state["trials"] = search(speedup_at, target.least, target.cost.whole, most, ratio * _MARGIN)
        state["limits"].append(limit)

    for attempt in range(len(state["limits"]) - 1, _MOST_ATTEMPTS):
        progress.save(state)
        limit = state["limits"][attempt]
        pruned = prune(replace(target, limit=limit), job.checkpoints / f"attempt-{attempt}")
        timing = stopwatch(pruned.model, _FINAL_SECONDS)
        if timing.after.speedup >= ratio:
            notes = {"round_to": target.round_to, "latency_model": state["model"], "trials": state["trials"]}
            return Outcome(pruned, timing, notes)
        shortfall = timing.after.speedup / ratio / _MARGIN ** (2 + 2 * attempt)
        state["limits"].append(max(target.least, limit * shortfall))
    raise _out_of_reach(ratio, timing.after.speedup, stopwatch)


def search(
    speedup_at: Callable[[float], float], least: float, whole: float, most: float, aim: float
) -> tuple[float, list[dict[str, float]]]:
    """The highest limit that was seen to reach `aim`, and each trial. The limit `least` gives `most`."""
    fast, slow, trials = (least, most), (whole, 1.0), list[dict[str, float]]()
    for _ in track(range(_MOST_SKETCHES), "Timing candidates"):
        # Time is close to linear in the limit. The clip keeps a step in the curve from stalling the search.
        way = (1 / slow[1] - 1 / (aim * _CLOSE_ENOUGH**0.5)) / max(1 / slow[1] - 1 / fast[1], 1e-9)
        limit = slow[0] + float(np.clip(way, 0.03 + 0.06 * len(trials), 0.85)) * (fast[0] - slow[0])
        speedup = speedup_at(limit)
        trials.append({"share": limit / whole, "speedup": speedup})
        fast, slow = ((limit, speedup), slow) if speedup >= aim else (fast, (limit, speedup))
        if aim <= speedup <= aim * _CLOSE_ENOUGH or slow[0] - fast[0] < 0.003 * whole:
            break
    return fast[0], trials


def _rounding(
    job: Job, target: Target, multiples: list[int], ratio: float, stopwatch: Stopwatch
) -> tuple[int, float]:
    """The first of `multiples` whose smallest model is fast enough, and that model's speed-up."""
    most = 1.0
    for multiple in multiples:
        narrowest = replace(target, round_to=multiple).narrowest
        smallest = _shape_only(job, narrowest, [block.name for block in target.blocks])
        most = max(most, stopwatch(smallest).after.speedup)
        if most >= ratio * _MARGIN:
            return multiple, most
    raise _out_of_reach(ratio, most / _MARGIN, stopwatch)


def sketch_timer(job: Job, prune: Pruner, target: Target, stopwatch: Stopwatch) -> Callable[[float], float]:
    @cache
    def timed(widths: tuple[int, ...], blocks: tuple[str, ...]) -> float:
        return stopwatch(_shape_only(job, np.array(widths), list(blocks)), _SKETCH_SECONDS).after.speedup

    def speedup_at(limit: float) -> float:
        aim = replace(target, limit=limit)
        if not isinstance(prune, Sketcher):
            return timed(tuple(uniformly(aim)), ())
        widths, blocks = prune.sketch(aim)
        return timed(tuple(widths), tuple(block.name for block in blocks))

    return speedup_at


def _shape_only(job: Job, widths: np.ndarray, blocks: list[str]) -> nn.Module:
    plan = keeping_best({group: np.zeros(group.size) for group in job.graph.groups}, widths)
    return apply_cut(job.model, replace(job.graph.cut(plan), blocks=blocks), share_uncut=True)


def _out_of_reach(ratio: float, most: float, stopwatch: Stopwatch) -> BudgetError:
    return BudgetError(
        f"cannot make the model {ratio:g} times as fast in {stopwatch.runtime}: "
        f"the most within reach is {np.floor(100 * most) / 100:.2f}"
    )
