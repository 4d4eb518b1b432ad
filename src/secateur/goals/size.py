"""Budgets in MACs, parameters or channels."""

import logging

from secateur.budget import Budget
from secateur.engine import cost
from secateur.engine.allocation import Target, uniformly
from secateur.goals.outcome import Outcome
from secateur.goals.stopwatch import Stopwatch
from secateur.methods import Job, Method

log = logging.getLogger(__name__)

# ONNX Runtime leaves its fast convolutions for a width that 4 does not divide, and SIMD blocks are 8 or 16.
_MULTIPLES = (4, 8, 16)


def meet_size(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Outcome:
    """If the user left the rounding open and the result is slower than the original, round more coarsely."""
    measure = cost_for(job, budget.kind)
    first = size_target(job, measure, budget.limit(measure.whole), round_to)
    first.require_reachable()
    coarser = [] if round_to else [Target(job.graph, measure, first.limit, n) for n in _MULTIPLES]
    prune, outcomes = method.study(job), list[Outcome]()
    for target in [first, *(target for target in coarser if target.least <= target.limit)]:
        pruned = prune(target, job.checkpoints / f"rounding-{len(outcomes)}")
        notes = {"round_to": None if target.graded else target.round_to}
        outcomes.append(Outcome(pruned, stopwatch(pruned.model), notes))
        if not outcomes[-1].timing.is_slower:
            return outcomes[-1]
    log.warning("the pruned model is slower than the original in %s", outcomes[0].timing.runtime)
    return max(outcomes, key=lambda outcome: outcome.timing.after.speedup)


def cost_for(job: Job, kind: str) -> cost.Cost:
    if kind == "keep_params":
        return cost.parameters(job.graph, job.model)
    return cost.channels(job.graph) if kind == "keep_channels" else cost.macs(job.graph)


def size_target(job: Job, measure: cost.Cost, limit: float, round_to: int | None) -> Target:
    """By default the rounding is graded, unless the model is too small to meet the limit closely so."""
    target = Target(job.graph, measure, limit, round_to or _MULTIPLES[-1], graded=not round_to)
    if round_to or (target.least <= limit and target.is_close(uniformly(target))):
        return target
    return Target(job.graph, measure, limit)
