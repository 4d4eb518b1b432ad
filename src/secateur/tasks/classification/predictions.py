"""A classifier's predictions and its accuracy."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples
from secateur.errors import SecateurError
from secateur.graph import Placement, evaluating
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.tasks import intervals
from secateur.tasks.classification.labels import check_range, class_labels, class_scores

_NO_LABELS = "accuracy needs an integer class label for each sample; or pass `evaluate`"

Classifier = Callable[..., Any]
"""A module, or any callable from tensors to tensors."""


@dataclass(frozen=True, eq=False)
class Predictions:
    """A row for each sample, in the samples' order."""

    top_classes: torch.Tensor
    """The likeliest classes, best first."""
    top_probabilities: torch.Tensor
    labels: torch.Tensor | None
    class_count: int

    def __len__(self) -> int:
        return len(self.top_classes)

    @property
    def classes(self) -> torch.Tensor:
        return self.top_classes[:, 0]

    @property
    def correct(self) -> torch.Tensor:
        if self.labels is None:
            raise SecateurError(_NO_LABELS)
        check_range(self.labels, self.class_count)
        return self.classes == self.labels

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * int(self.correct.sum()) / len(self)

    @property
    def standard_error(self) -> float:
        """Of the accuracy, in points."""
        return intervals.standard_error(self.accuracy, len(self))

    score = accuracy

    def paired_error(self, other: Predictions) -> float:
        was, now = self.correct, other.correct
        return intervals.difference_error(int((was & ~now).sum()), int((now & ~was).sum()), len(self))


def require_labels(samples: Samples) -> Samples:
    if class_labels(samples.example().target) is None:
        raise SecateurError(_NO_LABELS)
    return samples


def evaluate(model: Classifier, samples: Samples) -> Predictions:
    """`predict`, on samples that must have class labels."""
    found = predict(model, require_labels(samples))
    check_range(found.labels, found.class_count)  # type: ignore[arg-type]
    return found


def predict(model: Classifier, samples: Samples, *, top: int = 1) -> Predictions:
    return predict_together([model], samples, top=top)[0]


def predict_together(models: Sequence[Classifier], samples: Samples, *, top: int = 1) -> list[Predictions]:
    """In one pass, so that all see the very same tensors. Each process gets every row."""
    with ExitStack() as stack, without_tf32():
        for model in models:
            stack.enter_context(evaluating(model))
        places = [_fastest_placement(model, samples) for model in models]
        size = places[0].pass_size(samples.example(1))
        # One growing block: small tensors kept between the passes' large ones would fragment the heap.
        rows, width = bytearray(), 0
        for span, batch in zip(track(samples.spans(size), "Classifying"), samples.batches(size), strict=True):
            copies = [*(batch.copy() for _ in models[1:]), batch]  # a model may change its input in place
            parts = [_classify(m, place(x), top) for m, place, x in zip(models, places, copies, strict=True)]
            part = torch.column_stack([torch.full((len(parts[0]),), float(span.start)).double(), *parts])
            rows += part.numpy().tobytes()
            width = part.shape[1]
    shares = distributed.gathered((rows, width))
    table = torch.cat([torch.frombuffer(x, dtype=torch.float64).view(-1, n) for x, n in shares if n])
    return [_predictions(part) for part in table[table[:, 0].argsort(stable=True), 1:].chunk(len(models), 1)]


def _fastest_placement(model: Classifier, samples: Samples) -> Placement:
    plain = Placement.of(model)
    if not isinstance(model, nn.Module):
        return plain
    return plain.fastest(lambda place: place(samples.example()).run(model))


def _classify(model: Classifier, batch: Batch, top: int) -> torch.Tensor:
    """For each sample: its label or NaN, the class count, the likeliest classes and their probabilities."""
    scores = class_scores(batch.run(model))
    if scores is None:
        raise SecateurError("the model's output is not a row of class scores per sample; pass `evaluate`")
    (count, class_count), labels = scores.shape, class_labels(batch.target)
    probabilities, classes = scores.softmax(1).topk(min(top, class_count))
    labels = torch.full((count,), math.nan) if labels is None else labels
    columns = labels, torch.full((count,), class_count), classes, probabilities
    return torch.column_stack([column.cpu().double() for column in columns])


def _predictions(table: torch.Tensor) -> Predictions:
    labels, (classes, probabilities) = table[:, 0], table[:, 2:].chunk(2, 1)
    if probabilities.isnan().any():
        raise SecateurError("the model's output holds NaN or infinity")
    known = None if labels.isnan().any() else labels.long()
    return Predictions(classes.long(), probabilities.float(), known, int(table[0, 1]))
