"""Budgets in MACs, parameters or channels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from secateur.allocate import Target, cost
from secateur.graph import Graph, Layer
from secateur.methods import Job
from secateur.search.base import Choice, Search


class SizeSearch(Search):
    """Nothing is timed, so the same seed always gives the same plan."""

    def __post_init__(self) -> None:
        target = size_target(self.job, self.budget.kind, self.round_to)
        self._target = replace(target, limit=self.budget.limit(target.cost.whole))
        self._target.require_reachable()

    def choose(self, scores: Any) -> Choice:
        plan = self.method.allocate(self.job, scores, self._target)
        return Choice(self.finish(self.job, scores, plan), {"round_to": self.round_to})

    def without_cut(self) -> Choice | None:
        if self._target.limit < self._target.cost.whole or self.job.splits.trains:
            return None
        return Choice(self.uncut(self.builder.uncut), {})


def size_target(job: Job, kind: str, round_to: int | None) -> Target:
    """Its limit is yet to be set."""

    def measure(graph: Graph, factors: Sequence[Layer]) -> cost.Cost:
        if kind == "keep_params":
            return cost.parameters(graph, job.model, factors)
        return cost.channels(graph, factors) if kind == "keep_channels" else cost.macs(graph, factors)

    return replace(Target.of(job.graph, job.freedom, measure), round_to=round_to or 16, graded=not round_to)
