"""How well a pruned model does, beside the original, on samples that had no part in making it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from secateur.data import Batch, Samples
from secateur.errors import SecateurError, first_line
from secateur.methods import Job
from secateur.models import Origin
from secateur.report.mistakes import changed_images, classes_that_lost
from secateur.report.outputs import MOST_COMPARED, output_error
from secateur.train import Predictions, evaluate, paired_error, predict_together
from secateur.train.chance import PROBED, label_fault
from secateur.train.intervals import wilson_interval
from secateur.train.labels import class_labels, class_scores
from secateur.train.running import Placement, evaluating

log = logging.getLogger(__name__)


class Judge:
    """Tries the original at once, so that a mistake in `test` or `evaluate` shows before the long work."""

    def __init__(self, job: Job, origin: Origin | None, thumbnails: bool = False) -> None:
        self._job, self._thumbnails = job, thumbnails
        self._class_names = origin.class_names if origin else None
        self._score = None if job.metric is None else job.score(job.model)
        test, source = job.splits.test or job.data, job.splits.test_source
        self._classifies = classifies(job.model, test.example(), source)
        if source != "spare" and test.labelled and job.metric is None:
            if self._classifies:
                evaluate(job.model, test.shuffled(0)[:PROBED])
            else:
                log.warning("accuracy needs class scores and integer labels; pass `evaluate` for a score")

    def __call__(self, model: nn.Module) -> dict[str, Any]:
        job, splits = self._job, self._job.splits
        offered = splits.test and splits.test[: None if self._classifies else 4 * MOST_COMPARED]
        samples = offered and splits.unseen(offered)
        quality: dict[str, Any] = {"source": splits.test_source if samples else None, "samples": 0}
        report: dict[str, Any] = {"quality": quality}
        if self._score is not None:
            report["score"] = {"before": self._score, "after": job.score(model)}
        if offered and samples is not None:
            quality["left_out"] = len(offered) - len(samples)
        if samples and self._classifies:
            report |= self._classified(model, samples, quality)
        if samples and "accuracy" not in quality:
            quality["output_error"] = error = output_error(job, model, samples[:MOST_COMPARED])
            quality["samples"] = quality["samples"] or (error["samples"] if error else 0)
        return report

    def _classified(self, model: nn.Module, samples: Samples, quality: dict[str, Any]) -> dict[str, Any]:
        before, after = predict_together([self._job.model, model], samples)
        # Labels that came with `data` may be anything, such as the folder numbers of an ImageFolder.
        unsure = self._job.splits.test_source == "spare"
        if before.labels is not None and (fault := label_fault(before, decisive=unsure)):
            log.warning("the report gives no accuracy, because %s", fault)
            before, quality["label_fault"] = replace(before, labels=None), fault
        quality["samples"] = len(before)
        quality["agreement"] = _share("after", replace(after, labels=before.classes))
        found = {"changed": changed_images(samples, before, after, self._class_names, self._thumbnails)}
        if before.labels is None:
            return found
        change = {"change_error": paired_error(before, after)}
        quality["accuracy"] = _share("before", before) | _share("after", after) | change
        return found | {"classes": classes_that_lost(before, after, self._class_names)}


def _share(name: str, found: Predictions) -> dict[str, Any]:
    interval = list(wilson_interval(found.accuracy, len(found)))
    return {name: found.accuracy, f"{name}_error": found.standard_error, f"{name}_interval": interval}


def classifies(model: nn.Module, example: Batch, data_name: str) -> bool:
    """Any target but a class belongs to a regression, or gives a sample several labels."""
    scores = class_scores(try_out(model, example, data_name))
    has_class_targets = example.target is None or class_labels(example.target) is not None
    return scores is not None and len(scores) == example.size and has_class_targets


def try_out(model: Callable[..., Any], example: Batch, data_name: str) -> Any:
    """The model's output, or one line on why these inputs do not suit it."""
    try:
        with evaluating(model):
            return Placement.of(model)(example).run(model)
    except (RuntimeError, TypeError, AssertionError, ValueError) as error:
        raise SecateurError(f"the model does not run on {data_name}: {first_line(error)}") from error
