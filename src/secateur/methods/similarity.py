"""`similarity`: order-information similarity and graph clustering."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from secateur import distributed
from secateur.allocate import Target, in_proportion
from secateur.graph import Group, Selection
from secateur.importance import L1Norm
from secateur.importance.clustering import kernel_distances, order_distances, strongest_of_each_clique
from secateur.importance.filters import kernels
from secateur.methods.job import Job
from secateur.methods.sparse import SparseRecipe
from secateur.progress import track
from secateur.transforms import Plan


class _Scores(NamedTuple):
    sensitivity: dict[Group, float]
    distances: dict[Group, np.ndarray]
    strengths: dict[Group, np.ndarray]
    images: int


@dataclass(frozen=True, kw_only=True)
class Similarity(SparseRecipe):
    """Take widths from a sparsity-trained copy, and keep one of each clique of the original's filters."""

    order_weight: float = 0.5
    """The order distance's share of the measure. The kernel distance has the rest."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("order_weight", self.order_weight <= 1, "from 0 to 1")

    def score(self, job: Job) -> _Scores:
        groups, sparse = job.graph.groups, self.sparse_copy(job)
        known = {g: float(x.mean() / max(x.max(), 1e-30)) for g, x in sparse.scales.items()}
        sensitivity = {group: known.get(group, fmean(known.values())) for group in groups}
        distances = {
            group: distributed.agreed(self.distances(kernels(job.model, job.graph, group)))
            for group in track(groups, "Comparing filters")
        }
        return _Scores(
            sensitivity, distances, L1Norm().of_groups(job.model, job.graph), sparse.history.images
        )

    def allocate(self, job: Job, scores: _Scores, target: Target) -> Plan:
        (sensitivity, distances, strengths, images), selection, layers = scores, Selection(), []
        # The floor keeps the shares in proportion to the widths where all scales are equal.
        widths = in_proportion(target, [g.size * max(1 - x, 1e-6) for g, x in sensitivity.items()])
        for g, width in zip(job.graph.groups, widths, strict=True):
            selection[g], threshold = strongest_of_each_clique(g, distances[g], strengths[g], width)
            layers.append({"group": g.name, "sensitivity": sensitivity[g], "threshold": threshold})
        return Plan.keeping(job.graph, selection, layers=layers, search_images=images)

    def distances(self, blocks: list[torch.Tensor]) -> np.ndarray:
        order, kernel = (
            x / x.max().clamp(min=1e-30) for x in (order_distances(blocks), kernel_distances(blocks))
        )
        return kernel.lerp(order, self.order_weight).cpu().numpy()
