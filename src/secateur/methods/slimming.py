"""`slimming`: sparse batch-norm scales and one global threshold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from secateur.allocate import Target, by_priority
from secateur.calibration import DEFAULTS, Calibration
from secateur.graph import Graph, Group, with_weights_of
from secateur.importance.filters import l1_norms
from secateur.methods.base import Notes
from secateur.methods.job import Job
from secateur.methods.sparse import Sparse, SparseRecipe
from secateur.reconstruct import keep_means
from secateur.transforms import Plan

_BINS = 40


@dataclass(frozen=True, kw_only=True)
class Slimming(SparseRecipe):
    """Train the batch-norm scales towards zero, and remove the channels under one threshold."""

    rounds: int = 2
    """The most times to fine-tune, until that converges."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("rounds", self.rounds >= 1, "at least 1")

    def score(self, job: Job) -> Sparse:
        return self.sparse_copy(job)

    def allocate(self, job: Job, scores: Sparse, target: Target) -> Plan:
        importance = _for_every_group(scores.scales, scores.model, job.graph)
        widths = by_priority(target, [x[group.removal_order(x)] for group, x in importance.items()])
        selection = job.graph.best(importance, widths)
        return Plan.keeping(
            job.graph,
            selection,
            scales=_histogram(scores.scales, sum(g.size - len(selection[g]) for g in scores.scales)),
            sparse_steps=scores.history.steps,
            sparse_converged=scores.history.converged,
            search_images=scores.history.images,
        )

    def reconstruct(self, job: Job, scores: Sparse, plan: Plan, model: nn.Module) -> None:
        if self.repair:  # from the original, since the penalty has also shrunk the channels that stay
            super().reconstruct(job, scores, plan, model)
        else:
            samples = job.splits.calibration[: DEFAULTS.compensation_samples]
            with_weights_of(keep_means(Calibration(scores.model, job.graph, samples), plan.selection), model)

    def fine_tune(self, job: Job, plan: Plan, model: nn.Module) -> Notes:
        """The first cut meets the budget, so a later round has only to carry on with the fine-tuning."""
        rounds = []
        for turn in range(self.rounds):
            notes = super().fine_tune(replace(job.within(f"round-{turn}"), seed=job.seed + turn), plan, model)
            tuning = notes.get("training", {"converged": None, "images": 0})
            rounds.append({"fine_tuning_converged": tuning["converged"], "images": tuning["images"]})
            if tuning["converged"] is not False:
                break
        earlier = plan.notes["search_images"] + sum(x["images"] for x in rounds[:-1])
        return notes | {"rounds": rounds, "search_images": earlier}


def _for_every_group(
    real: dict[Group, np.ndarray], model: nn.Module, graph: Graph
) -> dict[Group, np.ndarray]:
    """A group with no batch norm borrows the others' spread of scales, so it loses the global rate."""
    everything = np.concatenate(list(real.values()))

    def borrowed(group: Group) -> np.ndarray:
        places = l1_norms(model, graph, group).argsort(kind="stable").argsort()
        return np.quantile(everything, (places + 1) / group.size)

    return {group: real[group] if group in real else borrowed(group) for group in graph.groups}


def _histogram(real: dict[Group, np.ndarray], removed: int) -> dict[str, Any]:
    ordered = np.sort(np.concatenate(list(real.values())))
    counts, edges = np.histogram(ordered, _BINS, (0, ordered[-1]))
    return {"counts": counts.tolist(), "edges": edges.tolist(), "threshold": float(ordered[removed])}
