"""Checks that take a pass over some of the data, made before the long work."""

import logging
from collections.abc import Sequence

from secateur.data import Samples
from secateur.data.variety import require_variety
from secateur.errors import SecateurError
from secateur.methods import Job, Method
from secateur.methods.recipe import is_supervised
from secateur.tasks.classification.chance import PROBED

log = logging.getLogger(__name__)


def vet(
    job: Job, methods: Sequence[Method], round_to: int | None = None, *, calibrates: bool = False
) -> None:
    """Refuse data that would give a poor model or a false decision. Do not train on labels that are noise."""
    task, splits = job.task, job.splits
    if round_to is not None and (type(round_to) is not int or round_to < 1):
        raise SecateurError(f"round_to must be a whole number of at least 1, not {round_to!r}")
    for method in methods:
        method.check(job)
    if calibrates or splits.trains or any(method.calibrates for method in methods):
        require_variety(splits.data)
    if splits.val is not None:
        require_meaning(job, splits.val)
    learns_labels = splits.trains and task.user_loss is None and task.metric and is_supervised(job)
    if learns_labels and (fault := task.label_fault(job.model, splits.train[:PROBED])):
        log.warning("training imitates the original and ignores the labels, because %s", fault)
        splits.train = splits.train.unlabelled()


def require_meaning(job: Job, samples: Samples) -> None:
    if fault := job.task.label_fault(job.model, samples.shuffled(0)[: 4 * PROBED]):
        raise SecateurError(f"{fault}; check the labels and the preprocessing")
