"""Checks on the data that take a pass over some of it, made before the long work."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from secateur.data import Samples
from secateur.data.variety import require_variety
from secateur.errors import SecateurError
from secateur.methods import Job, Method
from secateur.report.quality import classifies
from secateur.train import evaluate, predict
from secateur.train.chance import PROBED, label_fault

log = logging.getLogger(__name__)


def vetted(job: Job, methods: Sequence[Method]) -> Job:
    """Refuse data that would give a poor model or a false decision. Do not train on labels that are noise."""
    trains = job.trains or any(method.trains_early for method in methods)
    if trains or any(method.calibrates for method in methods):
        require_variety(job.splits.data)
    if job.val is not None:
        require_meaning(job, job.val)
    learns_labels = (
        trains and job.loss is None and job.data.labelled and classifies(job.model, job.example, "data")
    )
    if learns_labels and (fault := label_fault(predict(job.model, job.data[:PROBED]), decisive=True)):
        log.warning("training imitates the original and ignores the labels, because %s", fault)
        return replace(job, data=job.data.unlabelled())
    return job


def require_meaning(job: Job, samples: Samples) -> None:
    if fault := label_fault(evaluate(job.model, samples.shuffled(0)[: 4 * PROBED]), decisive=True):
        raise SecateurError(f"{fault}; check the labels and the preprocessing")
