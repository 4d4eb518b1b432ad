"""`slimming`: sparse batch-norm scales and one global threshold."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from secateur.engine.allocation import Target, by_priority
from secateur.engine.calibration import Calibration
from secateur.engine.constants import cut_keeping_constants
from secateur.engine.filters import l1_norms, scales
from secateur.graph import Graph, Group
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
    """The most times to go through sparsity training, the cut and fine-tuning, until that converges."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("rounds", self.rounds >= 1, "at least 1")

    def study(self, job: Job) -> Pruner:
        first = self.sparse_copy(job, job.model, job.checkpoints / "sparse")

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            (sparse, history), rounds, images = first, [], 0
            for turn in range(self.rounds):
                if turn:
                    sparse, history = self.sparse_copy(job, sparse, checkpoints / f"sparse-{turn}", turn)
                pruned = self._slim(job, sparse, target, checkpoints / f"round-{turn}")
                tuning = pruned.notes.get("training", {"converged": None, "images": 0})
                images += history.images + tuning["images"]
                rounds.append(
                    {
                        "sparse_steps": history.steps,
                        "sparse_converged": history.converged,
                        "threshold": pruned.notes["scales"]["threshold"],
                        "fine_tuning_converged": tuning["converged"],
                    }
                )
                if tuning["converged"] is not False:
                    break
            pruned.notes.update(rounds=rounds, search_images=images - tuning["images"])
            return pruned

        return prune

    def _slim(self, job: Job, sparse: nn.Module, target: Target, checkpoints: Checkpoints) -> Pruned:
        real = scales(sparse, job.graph)
        importance = _for_every_group(real, sparse, job.graph)
        widths = by_priority(target, [values[g.removal_order(values)] for g, values in importance.items()])
        plan = keeping_best(importance, widths)
        if self.repair:
            stage = self.cut(job, Stage.whole(job, sparse), plan)
        else:
            model = cut_keeping_constants(Calibration(sparse, job.graph, job.calibration[:256]), plan)
            stage = Stage(model, job.graph.after(plan), list(plan.values()))
        removed = sum(group.size - len(plan[group]) for group in real)
        return self.finish(job, stage, checkpoints, {"scales": _histogram(real, removed)})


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
