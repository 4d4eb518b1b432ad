"""What the published methods and the baselines share: two options, the cut, and the way they train."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from secateur.engine.allocation import Target, by_priority
from secateur.engine.calibration import Calibration
from secateur.engine.repair import cut_and_repair
from secateur.engine.trials import Compensator
from secateur.errors import SecateurError
from secateur.graph import Graph, Group, Plan, apply_cut
from secateur.methods.base import Job, Method, Pruned
from secateur.train import Checkpoints, History, Teacher, Training, fit
from secateur.train.labels import class_labels

_FOR_FOLDING = 256
_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number of 0 or more",
    float: "a number of 0 or more",
}


@dataclass(frozen=True, eq=False)
class Stage:
    """A model on its way down, for methods that cut more than once."""

    model: nn.Module
    graph: Graph
    """Of `model`."""
    kept: list[np.ndarray]
    """Each group's channels, numbered as in the job's graph."""

    @classmethod
    def whole(cls, job: Job, model: nn.Module | None = None) -> "Stage":
        groups = job.graph.groups
        return cls(job.model if model is None else model, job.graph, [np.arange(g.size) for g in groups])

    @property
    def widths(self) -> np.ndarray:
        return np.array([len(channels) for channels in self.kept], int)

    def plan(self, job: Job) -> Plan:
        return dict(zip(job.graph.groups, self.kept, strict=True))

    def state(self) -> dict[str, Any]:
        return {"weights": self.model.state_dict(), "kept": [torch.from_numpy(x) for x in self.kept]}

    @classmethod
    def restored(cls, job: Job, state: dict[str, Any]) -> "Stage":
        kept = [channels.numpy() for channels in state["kept"]]
        plan = dict(zip(job.graph.groups, kept, strict=True))
        model = apply_cut(job.model, job.graph.cut(plan))
        model.load_state_dict(state["weights"])
        return cls(model, job.graph.after(plan), kept)


@dataclass(frozen=True, kw_only=True)
class Recipe(Method):
    repair: bool = True
    """After each cut, refit the remaining weights by least squares."""
    distil: bool | None = None
    """Learn from the original model. The default after a repair on few samples, and without labels."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (kind, *_) = getattr(self, field.name), get_args(field.type) or [field.type]
            if kind in _KINDS and (value is not None or field.default is not None):
                fits = type(value) in (kind, int if kind is float else kind) and 0 <= value < math.inf
                self.require(field.name, fits, _KINDS[kind])

    def require(self, setting: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SecateurError(f"{self.name}: {setting} must be {wanted}, not {getattr(self, setting)!r}")

    def cut(self, job: Job, stage: Stage, plan: Plan, *, refit: bool = True) -> Stage:
        """A new stage, with a model of its own. `plan` is in terms of the stage's graph.

        Without `refit`, a repair only folds the lost channels into their readers.
        """
        if not self.repair or stage.graph.survivors(plan).all():
            model = apply_cut(stage.model, stage.graph.cut(plan))
        elif refit:
            model = cut_and_repair(Calibration(stage.model, stage.graph, job.calibration), plan)
        else:
            model = Compensator(stage.model, stage.graph, job.calibration[:_FOR_FOLDING])(plan)
        kept = [old[plan.get(g, slice(None))] for g, old in zip(stage.graph.groups, stage.kept, strict=True)]
        return Stage(model, stage.graph.after(plan), kept)

    def teacher(self, job: Job, stage: Stage) -> Teacher | None:
        wanted = self.repair and job.has_few_samples if self.distil is None else self.distil
        return job.teacher(stage.plan(job)) if wanted or not is_supervised(job) else None

    def train(
        self,
        job: Job,
        stage: Stage,
        settings: Training,
        checkpoints: Checkpoints | None = None,
        turn: int = 0,
    ) -> History:
        """Train the stage's model before the final training. Each `turn` draws other batches."""
        teacher = self.teacher(job, stage)
        options: dict[str, Any] = {"teacher": teacher, "loss": job.loss, "seed": job.seed + 1 + turn}
        samples = job.data if teacher is None else job.fitted
        return fit(stage.model, samples, settings, **options, checkpoints=checkpoints)

    def finish(self, job: Job, stage: Stage, checkpoints: Checkpoints, notes: Mapping[str, Any]) -> Pruned:
        """Give the stage's own model its final training."""
        training = job.train_finally(stage.model, checkpoints, self.teacher(job, stage))
        return Pruned(stage.model, stage.plan(job), {**notes, **training})


def is_supervised(job: Job) -> bool:
    return job.loss is not None or class_labels(job.data.example().target) is not None


def briefly(job: Job, steps: int, learning_rate: float) -> Training:
    """A few steps, with the batch size and augmentation of the final training."""
    return replace(job.training, steps=steps, learning_rate=learning_rate, until_converged=False)


def in_proportion(target: Target, shares: list[float]) -> np.ndarray:
    """Widths whose removals are in these proportions. What a group cannot give is shared out again."""
    turns = [
        np.arange(1, g.size + 1) / max(s, 1e-9) for g, s in zip(target.graph.groups, shares, strict=True)
    ]
    return by_priority(target, turns)


def keeping_best(importance: Mapping[Group, np.ndarray], widths: np.ndarray) -> Plan:
    return {g: g.best(values, width) for (g, values), width in zip(importance.items(), widths, strict=True)}
