"""Budgets in MACs, parameters or channels."""

from secateur.budget import Budget
from secateur.engine import cost
from secateur.engine.allocation import Target
from secateur.goals.outcome import Outcome
from secateur.goals.stopwatch import Stopwatch
from secateur.methods import Job, Method


def meet_size(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Outcome:
    """The timing is only reported, so the same seed always gives the same plan."""
    measure = cost_for(job, budget.kind)
    target = size_target(job, measure, budget.limit(measure.whole), round_to)
    target.require_reachable()
    pruned = method.study(job)(target, job.checkpoints / "size")
    return Outcome(pruned, stopwatch(pruned.model), {"round_to": round_to})


def cost_for(job: Job, kind: str) -> cost.Cost:
    if kind == "keep_params":
        return cost.parameters(job.graph, job.model)
    return cost.channels(job.graph) if kind == "keep_channels" else cost.macs(job.graph)


def size_target(job: Job, measure: cost.Cost, limit: float, round_to: int | None) -> Target:
    return Target(job.graph, measure, limit, round_to or 16, graded=not round_to)
