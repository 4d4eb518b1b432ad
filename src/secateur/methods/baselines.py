"""`l1` and `fpgm`: one score for each filter, and the same rate in each layer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from secateur.allocate import Target, uniformly
from secateur.graph import Group
from secateur.importance import GeometricMedian, Importance, L1Norm
from secateur.methods.job import Job
from secateur.methods.recipe import Recipe
from secateur.transforms import Plan


@dataclass(frozen=True, kw_only=True)
class _Uniform(Recipe):
    default_epochs: ClassVar[float] = 5
    importance: ClassVar[Importance]

    repair: bool = False

    @property
    def trains_early(self) -> bool:
        return False

    @property
    def calibrates(self) -> bool:
        return self.repair

    def score(self, job: Job) -> dict[Group, np.ndarray]:
        return self.importance.of_groups(job.model, job.graph)

    def allocate(self, job: Job, scores: dict[Group, np.ndarray], target: Target) -> Plan:
        return Plan.keeping(job.graph, job.graph.best(scores, uniformly(target)))


@dataclass(frozen=True, kw_only=True)
class L1(_Uniform):
    importance: ClassVar[Importance] = L1Norm()


@dataclass(frozen=True, kw_only=True)
class FPGM(_Uniform):
    importance: ClassVar[Importance] = GeometricMedian()
