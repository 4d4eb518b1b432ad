"""What the published methods and the baselines share: two options, the cut, and the way they train."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur.calibration import DEFAULTS, Calibration
from secateur.graph import Graph, Selection, with_weights_of
from secateur.methods.base import Method, train
from secateur.methods.job import Job
from secateur.reconstruct import Compensator, refit
from secateur.settings import Settings
from secateur.train import Checkpoints, Teacher
from secateur.transforms import Plan


@dataclass(frozen=True, eq=False)
class PartialCut:
    """A model on its way down, for methods that cut more than once."""

    model: nn.Module
    graph: Graph
    """Of `model`."""
    kept: list[np.ndarray]
    """Each group's channels, numbered as in the job's graph."""

    @classmethod
    def whole(cls, job: Job) -> PartialCut:
        return cls(job.model, job.graph, [np.arange(group.size) for group in job.graph.groups])

    def selection(self, job: Job) -> Selection:
        return dict(zip(job.graph.groups, self.kept, strict=True))

    def state(self) -> dict[str, Any]:
        return {"weights": self.model.state_dict(), "kept": [torch.from_numpy(x) for x in self.kept]}

    @classmethod
    def restored(cls, job: Job, state: dict[str, Any]) -> PartialCut:
        kept = [channels.numpy() for channels in state["kept"]]
        selection = dict(zip(job.graph.groups, kept, strict=True))
        model = job.graph.sliced(job.model, selection)
        model.load_state_dict(state["weights"])
        return cls(model, job.graph.after(selection), kept)


@dataclass(frozen=True, kw_only=True)
class Recipe(Method, Settings):
    repair: bool = True
    """After each cut, refit the remaining weights by least squares."""
    distil: bool | None = None
    """Learn from the original model. The default after a repair on few samples, and without labels."""

    def reconstruct(self, job: Job, scores: Any, plan: Plan, model: nn.Module) -> None:
        if plan.trained is not None:
            with_weights_of(plan.trained, model)
        elif self.repair:
            super().reconstruct(job, scores, plan, model)

    def teacher(self, job: Job, selection: Selection) -> Teacher | None:
        wanted = self.repair and job.task.has_few(job.splits.train) if self.distil is None else self.distil
        return super().teacher(job, selection) if wanted or not is_supervised(job) else None

    def cut_further(
        self, job: Job, cut: PartialCut, selection: Selection, *, refits: bool = True
    ) -> PartialCut:
        """`selection` is in terms of the cut's graph. Unless it `refits`, a repair only compensates."""
        graph, samples = cut.graph, job.splits.calibration
        model = graph.sliced(cut.model, selection)
        if self.repair and refits:
            refit(Calibration(cut.model, graph, samples), Plan.keeping(graph, selection), model)
        elif self.repair:
            few = samples[: DEFAULTS.compensation_samples]
            model = Compensator(Calibration(cut.model, graph, few))(selection)
        kept = [old[selection.get(g, slice(None))] for g, old in zip(graph.groups, cut.kept, strict=True)]
        return PartialCut(model, graph.after(selection), kept)

    def train_briefly(self, job: Job, cut: PartialCut, turn: int, **settings: Any) -> int:
        """With the final training's batch size and augmentation. Gives the images; each `turn` has others."""
        job = replace(job, seed=job.seed + 1 + turn, checkpoints=Checkpoints())
        training = replace(job.training, until_converged=False, **settings)
        return train(job, cut.model, training, self.teacher(job, cut.selection(job))).images


def is_supervised(job: Job) -> bool:
    return job.task.loss(job.model, job.example) is not None
