"""`l1` and `fpgm`: one score for each filter, and the same rate in each layer."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from secateur import distributed
from secateur.engine.allocation import Target, uniformly
from secateur.engine.filters import filters, l1_norms
from secateur.graph import Group
from secateur.methods.base import Job, Pruned, Pruner
from secateur.methods.recipe import Recipe, Stage, keeping_best
from secateur.train import Checkpoints


@dataclass(frozen=True, kw_only=True)
class _Uniform(Recipe):
    default_epochs: ClassVar[float] = 5

    repair: bool = False

    @property
    def trains_early(self) -> bool:
        return False

    @property
    def calibrates(self) -> bool:
        return self.repair

    @abstractmethod
    def importance(self, job: Job, group: Group) -> np.ndarray: ...

    def study(self, job: Job) -> Pruner:
        importance = {group: distributed.agreed(self.importance(job, group)) for group in job.graph.groups}

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            plan = keeping_best(importance, uniformly(target))
            return self.finish(job, self.cut(job, Stage.whole(job), plan), checkpoints, {})

        return prune


@dataclass(frozen=True, kw_only=True)
class L1(_Uniform):
    """Remove the filters with the smallest L1 norm (Li et al. 2017)."""

    name: ClassVar[str] = "l1"

    def importance(self, job: Job, group: Group) -> np.ndarray:
        return l1_norms(job.model, job.graph, group)


@dataclass(frozen=True, kw_only=True)
class FPGM(_Uniform):
    """Remove the filters nearest the geometric median: those closest to all others (He et al. 2019)."""

    name: ClassVar[str] = "fpgm"

    def importance(self, job: Job, group: Group) -> np.ndarray:
        rows = filters(job.model, job.graph, group).cpu().double()
        return torch.cdist(rows, rows).sum(1).numpy()
