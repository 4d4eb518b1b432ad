"""Budgets in MACs, parameters or channels."""

from typing import Any

from secateur.allocate import Target, cost
from secateur.methods import Job
from secateur.search.base import Choice, Search


class SizeSearch(Search):
    """Nothing is timed, so the same seed always gives the same plan."""

    def __post_init__(self) -> None:
        measure = cost_for(self.job, self.budget.kind)
        self._target = size_target(self.job, measure, self.budget.limit(measure.whole), self.round_to)
        self._target.require_reachable()

    def choose(self, scores: Any) -> Choice:
        return Choice(self.method.allocate(self.job, scores, self._target), {"round_to": self.round_to})


def cost_for(job: Job, kind: str) -> cost.Cost:
    if kind == "keep_params":
        return cost.parameters(job.graph, job.model)
    return cost.channels(job.graph) if kind == "keep_channels" else cost.macs(job.graph)


def size_target(job: Job, measure: cost.Cost, limit: float, round_to: int | None) -> Target:
    return Target(job.graph, measure, limit, round_to or 16, graded=not round_to)
