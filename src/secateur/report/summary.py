"""The contents of `report.json`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from secateur.budget import Budget
from secateur.data import Samples
from secateur.engine import cost
from secateur.goals import Outcome
from secateur.methods import Job, Method


def summarise(
    job: Job, method: Method, budget: Budget, outcome: Outcome, test: Samples | None, seconds: float
) -> dict[str, Any]:
    graph, pruned = job.graph, outcome.pruned
    widths = np.array([len(pruned.plan.get(group, group.units)) for group in graph.groups], int)
    macs = cost.macs(graph)
    return {
        "budget": asdict(budget) | outcome.notes,
        "method": {"name": method.name, "settings": vars(method), "notes": pruned.notes},
        "macs": {"before": macs.whole, "after": macs(widths)},
        "seconds": seconds,
    }
