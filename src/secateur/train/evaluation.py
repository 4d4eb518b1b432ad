"""A classifier's predictions, its accuracy, and how far to trust the figure."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples
from secateur.errors import SecateurError
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.train.labels import check_range, class_labels, class_scores
from secateur.train.running import Placement, evaluating


@dataclass(frozen=True, eq=False)
class Predictions:
    """A row for each sample, in the samples' order."""

    top_classes: torch.Tensor
    """The likeliest classes, best first."""
    top_probabilities: torch.Tensor
    labels: torch.Tensor | None

    def __len__(self) -> int:
        return len(self.top_classes)

    @property
    def classes(self) -> torch.Tensor:
        return self.top_classes[:, 0]

    @property
    def correct(self) -> torch.Tensor:
        if self.labels is None:
            raise SecateurError("accuracy needs a class label for each sample")
        return self.classes == self.labels

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * int(self.correct.sum()) / len(self)

    @property
    def standard_error(self) -> float:
        """Of the accuracy, in points."""
        return _standard_error(self.correct.double())


def paired_error(first: Predictions, second: Predictions) -> float:
    """The standard error, in points, of the difference between two accuracies on the same samples."""
    return _standard_error(first.correct.double() - second.correct.double())


def _standard_error(values: torch.Tensor) -> float:
    return 100 * float(values.std(correction=0)) / math.sqrt(len(values))


def evaluate(model: Callable[..., Any], samples: Samples, *, batch_size: int | None = None) -> Predictions:
    """`predict`, on samples that must have class labels."""
    if class_labels(samples.example().target) is None:
        raise SecateurError("accuracy needs an integer class label for each sample; or pass `evaluate`")
    return predict(model, samples, batch_size=batch_size)


def predict(
    model: Callable[..., Any], samples: Samples, *, top: int = 1, batch_size: int | None = None
) -> Predictions:
    """Classify with a module, or any callable from tensors to tensors. Each process gets every row."""
    placement, example = Placement.of(model), samples.example(1)
    with evaluating(model), without_tf32():
        if isinstance(model, nn.Module):
            placement = placement.fastest(lambda place: place(samples.example()).run(model))
        # One growing block: small tensors kept between the passes' large ones would fragment the heap.
        rows, width = bytearray(), 0
        for span in track(samples.spans(batch_size or placement.pass_size(example)), "Classifying"):
            part = _classify(model, placement(samples.fetch(span)), top)
            width = 1 + part.shape[1]
            rows += F.pad(part, (1, 0), value=span.start).numpy().tobytes()
    shares = distributed.gathered((rows, width))
    table = torch.cat([torch.frombuffer(x, dtype=torch.float64).view(-1, n) for x, n in shares if n])
    table = table[table[:, 0].argsort(stable=True)]
    labels, (classes, probabilities) = table[:, 1], table[:, 2:].chunk(2, 1)
    predictions = Predictions(classes.long(), probabilities.float(), None if labels[0] < 0 else labels.long())
    if predictions.top_probabilities.isnan().any():
        raise SecateurError("the model's output holds NaN or infinity")
    return predictions


def _classify(model: Callable[..., Any], batch: Batch, top: int) -> torch.Tensor:
    """For each sample: its label or -1, the likeliest classes, and their probabilities."""
    scores = class_scores(batch.run(model))
    if scores is None:
        raise SecateurError("the model's output is not a row of class scores per sample; pass `evaluate`")
    probabilities, classes = scores.softmax(1).topk(min(top, scores.shape[1]))
    if (labels := class_labels(batch.target)) is not None:
        check_range(labels := labels.cpu(), scores.shape[1])
    columns = torch.full((len(scores),), -1) if labels is None else labels, classes, probabilities
    return torch.column_stack([column.cpu().double() for column in columns])
