"""`slimming`: sparse batch-norm scales and one global threshold."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import nn

from secateur.engine.allocation import Target, by_priority
from secateur.engine.calibration import Calibration
from secateur.engine.constants import cut_keeping_constants
from secateur.engine.filters import l1_norms
from secateur.graph import Graph, Group, Plan
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Stage, keeping_best
from secateur.methods.sparse import SparseRecipe
from secateur.train import Checkpoints

_BINS = 40


@dataclass(frozen=True, kw_only=True)
class Slimming(SparseRecipe):
    """Train the batch-norm scales towards zero, and remove the channels under one threshold."""

    name: ClassVar[str] = "slimming"

    rounds: int = 2
    """The most times to fine-tune, until that converges."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("rounds", self.rounds >= 1, "at least 1")

    def study(self, job: Job) -> Pruner:
        sparse = self.sparse_copy(job)
        importance = _for_every_group(sparse.scales, sparse.model, job.graph)

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            widths = by_priority(target, [x[group.removal_order(x)] for group, x in importance.items()])
            plan = keeping_best(importance, widths)
            stage, rounds = self._slimmed(job, sparse.model, plan), list[dict[str, Any]]()
            # The first cut meets the budget, so a later round has only to carry on with the fine-tuning.
            for turn in range(self.rounds):
                pruned = self.finish(
                    replace(job, seed=job.seed + turn), stage, checkpoints / f"round-{turn}", {}
                )
                tuning = pruned.notes.get("training", {"converged": None, "images": 0})
                rounds.append({"fine_tuning_converged": tuning["converged"], "images": tuning["images"]})
                if tuning["converged"] is not False:
                    break
            pruned.notes.update(
                scales=_histogram(sparse.scales, sum(g.size - len(plan[g]) for g in sparse.scales)),
                sparse_steps=sparse.history.steps,
                sparse_converged=sparse.history.converged,
                rounds=rounds,
                search_images=sparse.history.images + sum(earlier["images"] for earlier in rounds[:-1]),
            )
            return pruned

        return prune

    def _slimmed(self, job: Job, sparse: nn.Module, plan: Plan) -> Stage:
        if (
            self.repair
        ):  # the penalty has also shrunk the channels that stay, so the original is the better start
            return self.cut(job, Stage.whole(job), plan)
        model = cut_keeping_constants(Calibration(sparse, job.graph, job.calibration[:256]), plan)
        return Stage(model, job.graph.after(plan), list(plan.values()))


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
