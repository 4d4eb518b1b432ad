"""How well a pruned model does, beside the original."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, SupportsFloat

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, tensors_in
from secateur.errors import SecateurError, first_line
from secateur.graph.record import record
from secateur.graph.replay import Program, Run
from secateur.graph.surgery import copy_of
from secateur.graph.tape import Tape
from secateur.methods import Job, Method
from secateur.methods.base import CALIBRATION_SAMPLES
from secateur.models import Origin
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.report.mistakes import changed_images, classes_that_lost
from secateur.train import Predictions, paired_error, predict
from secateur.train.labels import class_labels, class_scores
from secateur.train.running import Placement, evaluating

log = logging.getLogger(__name__)

# Where the user set no samples aside for a figure, a rough one is enough.
_MOST_CLASSIFIED = 1000
_MOST_COMPARED = 32
_NEAR_CHANCE = 5.0


@dataclass(frozen=True)
class Evidence:
    samples: Samples
    source: str
    """test or val; else a part of `data`: spare (not calibrated on), training or calibration."""

    @classmethod
    def choose(cls, job: Job, method: Method, test: Samples | None) -> "Evidence":
        given = [cls(x, source) for x, source in ((test, "test"), (job.val, "val")) if x is not None]
        if given:
            return next((evidence for evidence in given if evidence.samples.labelled), given[0])
        spare = job.data[getattr(method, "samples", CALIBRATION_SAMPLES) :]
        if job.training.epochs or method.default_epochs:
            return cls(job.data[-_MOST_CLASSIFIED:], "training")
        if not len(spare):
            return cls(job.data[-_MOST_CLASSIFIED:], "calibration")
        return cls(spare[:_MOST_CLASSIFIED], "spare")


class Judge:
    """Scores the original at once, so that a mistake in `test` or `evaluate` shows before the long work."""

    def __init__(self, job: Job, evidence: Evidence, origin: Origin | None) -> None:
        self._job, self._samples, self._source = job, evidence.samples, evidence.source
        self._class_names = origin.class_names if origin else None
        self._score = None if job.metric is None else _own_score(job, job.model)
        self._predictions: Predictions | None = None
        example, is_set_aside = self._samples.example(), self._source in ("test", "val")
        scores = class_scores(try_out(job.model, example, self._source))
        if scores is None or len(scores) != example.size or not _has_class_targets(example):
            if is_set_aside and self._samples.labelled and job.metric is None:
                log.warning("accuracy needs class scores and integer labels; pass `evaluate` for a score")
            self._samples = self._samples[:_MOST_COMPARED]
            return
        if job.metric is not None or not is_set_aside:
            self._samples = _without_stray_labels(self._samples, scores.shape[1])
        self._predictions = found = predict(job.model, self._samples)
        if found.labels is not None and (verdict := near_chance(found, scores.shape[1])):
            log.warning("%s; check the preprocessing and the labels", verdict)
            if not is_set_aside:  # such as the folder numbers of an ImageFolder
                self._samples, self._predictions = _unlabelled(self._samples), replace(found, labels=None)

    def __call__(self, model: nn.Module) -> dict[str, Any]:
        quality: dict[str, Any] = {"source": self._source, "samples": len(self._samples)}
        report: dict[str, Any] = {"quality": quality}
        if self._score is not None:
            report["score"] = {"before": self._score, "after": _own_score(self._job, model)}
        before = self._predictions
        if before is None or before.labels is None:
            quality["output_error"] = _output_error(self._job, model, self._samples[:_MOST_COMPARED])
        if before is None:
            return report
        after = predict(model, self._samples)
        agreement = replace(after, labels=before.classes)
        quality["agreement"] = {"after": agreement.accuracy, "after_error": agreement.standard_error}
        report["changed"] = changed_images(self._samples, before, after, self._class_names)
        if before.labels is not None:
            quality["accuracy"] = {
                "before": before.accuracy,
                "before_error": before.standard_error,
                "after": after.accuracy,
                "after_error": after.standard_error,
                "change_error": paired_error(before, after),
            }
            report["classes"] = classes_that_lost(before, after, self._class_names)
        return report


def near_chance(found: Predictions, classes: int) -> str | None:
    """Words to that effect, if the unpruned model does little better than a guess."""
    if found.accuracy > 100 / classes + _NEAR_CHANCE:
        return None
    return f"the unpruned model scores {found.accuracy:.1f}%, near chance ({100 / classes:.1f}%)"


def try_out(model: Callable[..., Any], example: Batch, data_name: str) -> Any:
    """The model's output, or one line on why these inputs do not suit it."""
    try:
        with evaluating(model):
            return Placement.of(model)(example).run(model)
    except (RuntimeError, TypeError, AssertionError, ValueError) as error:
        raise SecateurError(f"the model does not run on {data_name}: {first_line(error)}") from error


def _own_score(job: Job, model: nn.Module) -> float:
    score = job.metric(copy_of(model))  # type: ignore[misc]
    if not isinstance(score, SupportsFloat) or not math.isfinite(score):
        raise SecateurError(f"evaluate must return one finite number, not {score!r:.60}")
    return float(score)


def _has_class_targets(example: Batch) -> bool:
    """Or none. Any other target belongs to a regression, or gives a sample several labels."""
    return example.target is None or class_labels(example.target) is not None


def _without_stray_labels(samples: Samples, classes: int) -> Samples:
    """Labels that nothing relies on may be anything. They count only if all are classes of the model."""
    labels = (class_labels(batch.target) for batch in samples.batches(16))
    if all(distributed.gathered(all(x is not None and 0 <= x.min() <= x.max() < classes for x in labels))):
        return samples
    return _unlabelled(samples)


def _unlabelled(samples: Samples) -> Samples:
    return replace(samples, read=lambda chosen: replace(samples.read(chosen), target=None))


def _output_error(job: Job, model: nn.Module, samples: Samples) -> dict[str, float] | None:
    """The norm of the outputs' change over their norm, in percent, averaged over the output tensors."""
    errors = []
    placement = Placement.of(job.model)
    with evaluating(job.model), evaluating(model), without_tf32():
        for span in track(samples.spans(2), "Comparing outputs"):
            pairs = _outputs(job, model, placement(samples.fetch(span)))
            errors += [
                float((got - want).norm() / want.norm())
                for want, got in pairs
                if want.is_floating_point() and want.shape == got.shape and want.any()
            ]
    errors = [error for share in distributed.gathered(errors) for error in share if math.isfinite(error)]
    return {"after": 100 * fmean(errors), "samples": len(samples)} if errors else None


def _outputs(job: Job, model: nn.Module, batch: Batch) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """A detector is made to pick the original's boxes, so that the two outputs line up."""
    if not job.graph.route.tape.dynamic:
        wanted, got = (tensors_in(batch.map_inputs(torch.clone).run(m)) for m in (job.model, model))
    else:
        script = record(job.model, batch)
        wanted, got = _replayed(script, batch), _replayed(record(model, batch, script=script), batch)
    return zip(wanted, got, strict=False)


def _replayed(tape: Tape, batch: Batch) -> list[torch.Tensor]:
    if tape.failure:
        return []
    with torch.inference_mode():
        run = Run(Program(tape), batch)
        run.until(None)
    return [run[value] for value in tape.outputs]
