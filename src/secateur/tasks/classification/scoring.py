"""Accuracy of many cuts of one model, from cached activations and no more samples than the verdict needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from secateur import distributed
from secateur.data import Samples
from secateur.graph import Placement
from secateur.graph.trials import Trials
from secateur.tasks.classification.labels import class_labels, class_scores
from secateur.tasks.classification.predictions import evaluate
from secateur.tasks.scoring import ROUNDING, Scored, Scorer

_LEAST_SCORED = 64
_PROBED = 256
"""The samples that every trial scores, whatever its verdict."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Classified(Scored):
    """Its harm is the KL divergence from its parent."""

    correct: torch.Tensor
    probe: torch.Tensor
    """The log-probabilities of the first samples."""


class AccuracyScorer(Scorer):
    def __init__(self, val: Samples, original: nn.Module, like: nn.Module | None) -> None:
        # A rejection is certain sooner if the samples that are hardest for a like model come first.
        if like is not None and len(found := evaluate(like, val)) == len(val):
            margins = found.top_probabilities[:, 0] * found.correct
            val = val[np.argsort(margins.numpy(), kind="stable")]
        self._trials = Trials(val, Placement.of(original).pass_size(val.example(1)))
        self._rounds = max(distributed.gathered(len(self._trials)))

    def __call__(
        self, model: nn.Module, parent: _Classified | None = None, tolerance: float = math.inf
    ) -> Scored:
        correct, probe, before = torch.empty(0, dtype=torch.bool), [], parent.correct if parent else None
        for scores, labels in self._batches(model, parent.model if parent else model):
            if len(correct) < _PROBED:
                probe.append(scores.log_softmax(1))
            correct = torch.cat([correct, scores.argmax(1) == labels])
            count = len(correct) if before is None else len(before)
            score = 100 * (count - int((~correct).sum())) / count
            if parent and len(correct) >= _PROBED and parent.score - score > tolerance + ROUNDING:
                break
        own = torch.cat(probe)
        wanted = own if parent is None else parent.probe
        harm = float(F.kl_div(own, wanted, reduction="batchmean", log_target=True))
        return _Classified(model, score, harm, correct=correct, probe=own)

    def estimate(self, model: nn.Module, parent: _Classified) -> float:
        """The score, from fewer samples if the model has collapsed. They must be in random order.

        The variance p(1 − p) / n of an accuracy p is small near 0. Scoring ends once it is under that which
        all the samples leave at 50%.
        """
        right = seen = 0
        for scores, labels in self._batches(model, parent.model):
            right, seen = right + int((scores.argmax(1) == labels).sum()), seen + len(labels)
            share = (right + 2) / (seen + 4)  # Agresti and Coull's, which is never 0
            collapsed = seen >= _LEAST_SCORED and 100 * share < parent.score / 2
            if collapsed and share * (1 - share) / seen <= 0.25 / len(parent.correct):
                break
        return 100 * right / seen

    def _batches(self, model: nn.Module, parent: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every process gets every batch's scores and labels, in the samples' order."""
        own = (
            [x.cpu() for x in (class_scores(output), class_labels(target)) if x is not None]
            for output, target in self._trials.outputs(model, parent)
        )
        for part in islice(chain(own, repeat([])), self._rounds):
            for scores, labels in filter(None, distributed.gathered(part)):
                yield scores.nan_to_num(), labels
