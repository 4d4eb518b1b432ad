"""Classification, scored by accuracy in percent."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur.data import Batch, Samples, scores_in, tensors_in
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.tasks.base import Loss, Showing, Task
from secateur.tasks.classification.chance import label_fault
from secateur.tasks.classification.labels import check_range, class_labels, class_scores
from secateur.tasks.classification.mistakes import changed_images, classes_that_lost
from secateur.tasks.classification.predictions import Predictions, predict_together, require_labels
from secateur.tasks.classification.scoring import AccuracyScorer
from secateur.tasks.intervals import wilson_interval
from secateur.tasks.outputs import MOST_COMPARED, output_errors, paired, relative_error
from secateur.tasks.scoring import Scorer

log = logging.getLogger(__name__)

_LEAST_CLASSES = 5
_COMMON_SHARE = 0.9
"""How much of a shift of all scores is overlooked. Not all, since the output may not be scores."""
_PROJECTION_TEMPERATURE = 2.0
"""In standard deviations of the scores."""
_DISTILLATION_TEMPERATURE = 4.0
_AUXILIARY_WEIGHT = 0.3


class Classification(Task):
    name, metric = "classification", "Accuracy"
    most_scored = 1000

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        """Any target but a class belongs to a regression, or gives a sample several labels."""
        has_classes = not targets or any(class_labels(target) is not None for target in targets)
        return (scores := class_scores(output)) is not None and len(scores) == example.size and has_classes

    def projection(self, output: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
        """The high scores matter most, and a shift of them all hardly matters: nearly the Fisher metric."""
        if not (_are_scores(output) and output.isfinite().all()):
            return signs
        shares = (output / (_PROJECTION_TEMPERATURE * output.std(1, keepdim=True) + 1e-12)).softmax(1)
        signs = signs * (shares * output.shape[1]).sqrt()
        return signs - _COMMON_SHARE * shares * signs.sum(1, keepdim=True)

    def change(self, output: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """A gain on a sample's scores changes no prediction, and a smaller input often brings one."""
        if not _are_scores(output):
            return output - wanted
        got, want = (x - x.mean(1, True) for x in (output, wanted))
        return got * want.norm(dim=1, keepdim=True) / (got.norm(dim=1, keepdim=True) + 1e-12) - want

    def distance(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        pairs = [(_centred(x), _centred(y)) for x, y in paired(output, wanted)]
        return [relative_error(*pair) for pair in pairs]

    def distillation_loss(self, output: Any, wanted: Any) -> torch.Tensor | float:
        """Adds the KL divergence of the softened scores (Hinton et al. 2015)."""
        loss, got, want = super().distillation_loss(output, wanted), scores_in(output), scores_in(wanted)
        if got is None or want is None or got.shape != want.shape:
            return loss
        got, want = ((x.float() / _DISTILLATION_TEMPERATURE).log_softmax(1) for x in (got, want))
        return loss + _DISTILLATION_TEMPERATURE**2 * F.kl_div(
            got, want, reduction="batchmean", log_target=True
        )

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        if self.user_loss is not None or class_labels(example.target) is None:
            return self.user_loss
        return partial(_cross_entropy, len(tensors_in(try_out(model, example, "data"))))

    def is_invariant(self, target: Any) -> bool:
        return target is None or class_labels(target) is not None

    def evaluate(self, models: Sequence[nn.Module], samples: Samples) -> Sequence[Predictions]:
        return predict_together(models, require_labels(samples))

    def scorer(self, val: Samples | None, original: nn.Module, like: nn.Module | None = None) -> Scorer:
        if self.user_metric is not None or val is None:
            return super().scorer(val, original)
        return AccuracyScorer(val, original, like)

    def label_fault(self, original: nn.Module, samples: Samples) -> str | None:
        return label_fault(self.evaluate([original], samples)[0], decisive=True)

    def compare(
        self, original: nn.Module, models: Sequence[nn.Module], samples: Samples, showing: Showing
    ) -> list[dict[str, Any]]:
        before, *others = predict_together([original, *models], samples)
        shared: dict[str, Any] = {"samples": len(before)}
        if before.labels is not None and (fault := label_fault(before, decisive=not showing.trusts_labels)):
            log.warning("the report gives no accuracy, because %s", fault)
            before, shared["label_fault"] = replace(before, labels=None), fault

        def compared(after: Predictions, error: Any) -> dict[str, Any]:
            quality = shared | {"agreement": _share("after", replace(after, labels=before.classes))}
            changed = changed_images(samples, before, after, showing.class_names, showing.thumbnails)
            if before.labels is None:
                return {"quality": quality | {"output_error": error}, "changed": changed}
            change = {"change_error": before.paired_error(after)}
            quality["accuracy"] = _share("before", before) | _share("after", after) | change
            classes = classes_that_lost(before, after, showing.class_names)
            return {"quality": quality, "changed": changed, "classes": classes}

        if before.labels is not None:
            return [compared(after, None) for after in others]
        errors = output_errors(original, models, samples[:MOST_COMPARED])
        return list(map(compared, others, errors, strict=True))


def _are_scores(output: torch.Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] >= _LEAST_CLASSES


def _centred(output: torch.Tensor) -> torch.Tensor:
    """A shift of all class scores changes no prediction, yet it can be most of their variance."""
    return output - _COMMON_SHARE * output.mean(1, True) if _are_scores(output) else output


def _cross_entropy(usual_outputs: int, output: Any, target: torch.Tensor) -> torch.Tensor:
    """Outputs beyond those of eval mode are auxiliary heads."""
    scores, labels = class_scores(output), target.flatten().long()
    if scores is None:
        raise SecateurError("in train mode the model does not return class scores; pass `loss`")
    check_range(labels, scores.shape[1])
    auxiliary = [x for x in tensors_in(output)[usual_outputs:] if x.shape == scores.shape]
    extra = sum(F.cross_entropy(x.float(), labels) for x in auxiliary)
    return F.cross_entropy(scores, labels) + _AUXILIARY_WEIGHT * extra


def _share(name: str, found: Predictions) -> dict[str, Any]:
    interval = list(wilson_interval(found.accuracy, len(found)))
    return {name: found.accuracy, f"{name}_error": found.standard_error, f"{name}_interval": interval}
