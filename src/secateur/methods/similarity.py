"""`similarity`: order-information similarity and graph clustering."""

from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch

from secateur import distributed
from secateur.engine.allocation import Target
from secateur.engine.clustering import kernel_distances, order_distances, strongest_of_each_clique
from secateur.engine.filters import kernels, l1_norms
from secateur.graph import Plan
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Stage, in_proportion
from secateur.methods.sparse import SparseRecipe
from secateur.progress import track
from secateur.train import Checkpoints


@dataclass(frozen=True, kw_only=True)
class Similarity(SparseRecipe):
    """Take widths from a sparsity-trained copy, and keep one of each clique of the original's filters."""

    name: ClassVar[str] = "similarity"

    order_weight: float = 0.5
    """The order distance's share of the measure. The kernel distance has the rest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("order_weight", self.order_weight <= 1, "from 0 to 1")

    def study(self, job: Job) -> Pruner:
        groups = job.graph.groups
        sparse = self.sparse_copy(job)
        known = {g: float(x.mean() / max(x.max(), 1e-30)) for g, x in sparse.scales.items()}
        sensitivity = {group: known.get(group, fmean(known.values())) for group in groups}
        distances = {
            group: distributed.agreed(self.distances(kernels(job.model, job.graph, group)))
            for group in track(groups, "Comparing filters")
        }
        strengths = {group: distributed.agreed(l1_norms(job.model, job.graph, group)) for group in groups}

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            # The floor keeps the shares in proportion to the widths where all scales are equal.
            widths = in_proportion(target, [g.size * max(1 - sensitivity[g], 1e-6) for g in groups])
            plan: Plan = {}
            layers = []
            for group, width in zip(groups, widths, strict=True):
                plan[group], threshold = strongest_of_each_clique(
                    group, distances[group], strengths[group], width
                )
                layers.append(
                    {"group": group.name, "sensitivity": sensitivity[group], "threshold": threshold}
                )
            notes = {"layers": layers, "search_images": sparse.history.images}
            return self.finish(job, self.cut(job, Stage.whole(job), plan), checkpoints, notes)

        return prune

    def distances(self, blocks: list[torch.Tensor]) -> np.ndarray:
        order, kernel = (
            x / x.max().clamp(min=1e-30) for x in (order_distances(blocks), kernel_distances(blocks))
        )
        return kernel.lerp(order, self.order_weight).cpu().numpy()
