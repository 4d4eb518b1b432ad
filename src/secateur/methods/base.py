"""A pruning method: it plans for a target, and recovers a plan."""

import json
import logging
from abc import ABC, abstractmethod
from dataclasses import is_dataclass, replace
from typing import Any, ClassVar

from torch import nn

from secateur.allocate import Target
from secateur.calibration import Calibration
from secateur.graph import Selection, copy_of, with_weights_of
from secateur.importance import Importance
from secateur.methods.job import Job
from secateur.reconstruct import refit
from secateur.train import History, Teacher, Training, fit
from secateur.train.distillation import distance
from secateur.transforms import Plan, Resize

log = logging.getLogger(__name__)

Notes = dict[str, Any]
"""JSON for the report."""


class Method(ABC):
    """Its attributes are its settings. Only `allocate` has to be written."""

    name: ClassVar[str]
    """By default the class's own, in lower case."""
    default_epochs: ClassVar[float] = 0
    needs_validation: ClassVar[bool] = False
    freedoms: ClassVar[tuple[str, ...]] = ()
    """What its plans can change besides channel counts, by the names that `allow` takes."""
    slow_to_allocate: ClassVar[bool] = False
    """A search for speed then times even cuts first, and asks for a plan only near the end."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    @property
    def settings(self) -> Notes:
        return json.loads(json.dumps(vars(self), default=_described, skipkeys=True))

    @property
    def trains_early(self) -> bool:
        """Whether it trains on the data before the final training."""
        return bool(self.default_epochs)

    @property
    def calibrates(self) -> bool:
        """Whether the result depends on the data, even with no training."""
        return True

    def check(self, job: Job) -> None:  # noqa: B027
        """Raise, before any work, if the job lacks something that the method needs."""

    def score(self, job: Job) -> Any:
        """The work that no budget affects. The other stages are given what this returns."""
        return None

    @abstractmethod
    def allocate(self, job: Job, scores: Any, target: Target) -> Plan:
        """A search may ask for several targets."""

    def recover(self, job: Job, scores: Any, plan: Plan) -> tuple[nn.Module, Notes]:
        """The finished model."""
        model = plan.apply(job.model)
        self.reconstruct(job, scores, plan, model)
        plan[Resize].install(model)
        return model, plan.notes | self.fine_tune(job, plan, model)

    def reconstruct(self, job: Job, scores: Any, plan: Plan, model: nn.Module) -> None:
        refit(Calibration(job.model, job.graph, job.splits.calibration), plan, model)

    def fine_tune(self, job: Job, plan: Plan, model: nn.Module) -> Notes:
        """Distillation that does harm is undone."""
        if not job.training.has_steps:
            return {}
        teacher, guard = self.teacher(job, plan.selection), job.splits.guard
        if teacher and plan[Resize].size:
            plan[Resize].install((teacher := replace(teacher, model=copy_of(teacher.model))).model)
        before = copy_of(model) if teacher and len(guard) else None
        history = train(job.within("final"), model, job.training, teacher)
        if before is None:
            return {"training": history.to_json()}
        if (is_kept := job.task.is_better(model, before, guard)) is None:
            # A dense output's shape follows the input's size, so the two can compare only at the same one.
            original = teacher.model if teacher and job.task.follows_size else job.model
            now, was = (distance(job.task, x, original, guard) for x in (model, before))
            is_kept = now < was
        if not is_kept:
            log.warning("training made the model worse on held-out samples, so it is undone")
            with_weights_of(before, model)
        return {"training": history.to_json(), "training_kept": is_kept}

    def teacher(self, job: Job, selection: Selection) -> Teacher | None:
        """None trains on the targets alone."""
        return Teacher.of(job.model, job.graph, selection)


def train(job: Job, model: nn.Module, settings: Training, teacher: Teacher | None) -> History:
    samples = job.splits.train if teacher is None else job.splits.distilled
    return fit(
        model, samples, settings, task=job.task, teacher=teacher, seed=job.seed, checkpoints=job.checkpoints
    )


def _described(setting: Any) -> Any:
    if isinstance(setting, Importance) or is_dataclass(setting):
        return {"type": type(setting).__name__, **vars(setting)}
    return getattr(setting, "__name__", type(setting).__name__)
