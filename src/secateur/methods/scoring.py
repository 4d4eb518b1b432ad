"""Score many cuts of one model cheaply: for `adaptive`'s accuracy guard, and for `sensitivity`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from secateur import distributed
from secateur.engine.trials import Trials
from secateur.errors import SecateurError
from secateur.methods.base import Job
from secateur.train import evaluate
from secateur.train.labels import class_labels, class_scores
from secateur.train.running import Placement

ROUNDING = 1e-9
_LEAST_SCORED = 64
_PROBED = 256
"""The samples that every trial scores, whatever its verdict."""


@dataclass(frozen=True, eq=False)
class Scored:
    model: nn.Module
    score: float
    """If scoring ended early, the most that it could have come to."""
    harm: float = 0.0
    """The KL divergence from its parent, which is steadier than accuracy. With a metric, the drop."""
    correct: torch.Tensor | None = None
    probe: torch.Tensor | None = None
    """The log-probabilities of the first samples."""


class Scorer:
    """The user's metric, or else accuracy on `val` in percent."""

    def __init__(self, job: Job, *, hardest_for: nn.Module | None = None) -> None:
        """A rejection is certain sooner if the samples that are hardest for a like model come first."""
        self._job, self._trials = job, None
        if job.metric is None and (val := job.val) is not None:
            if hardest_for is not None and len(found := evaluate(hardest_for, val)) == len(val):
                margins = found.top_probabilities[:, 0] * found.correct
                val = val[np.argsort(margins.numpy(), kind="stable")]
            self._trials = Trials(val, Placement.of(job.model).pass_size(val.example(1)))
            self._rounds = max(distributed.gathered(len(self._trials)))

    def __call__(self, model: nn.Module, parent: Scored | None = None, tolerance: float = math.inf) -> Scored:
        """Scoring ends once `model` is certain to have lost more than `tolerance` points of its parent's."""
        if self._trials is None:
            if not math.isfinite(score := distributed.agreed(self._job.score(model))):
                raise SecateurError(f"`evaluate` gave {score}, which cannot be compared")
            return Scored(model, score, parent.score - score if parent else 0.0)
        correct, probe, before = torch.empty(0, dtype=torch.bool), [], parent.correct if parent else None
        for scores, labels in self._batches(self._trials, model, parent.model if parent else model):
            if len(correct) < _PROBED:
                probe.append(scores.log_softmax(1))
            correct = torch.cat([correct, scores.argmax(1) == labels])
            count = len(correct) if before is None else len(before)
            score = 100 * (count - int((~correct).sum())) / count
            if parent and len(correct) >= _PROBED and parent.score - score > tolerance + ROUNDING:
                break
        own = torch.cat(probe)
        wanted = own if parent is None or parent.probe is None else parent.probe
        harm = float(F.kl_div(own, wanted, reduction="batchmean", log_target=True))
        return Scored(model, score, harm, correct, own)

    def estimate(self, model: nn.Module, parent: Scored) -> float:
        """The score, from fewer samples if the model has collapsed. They must be in random order.

        The variance p(1 − p) / n of an accuracy p is small near 0. Scoring ends once it is under that which
        all the samples leave at 50%.
        """
        if self._trials is None or parent.correct is None:
            return self(model).score
        right = seen = 0
        for scores, labels in self._batches(self._trials, model, parent.model):
            right, seen = right + int((scores.argmax(1) == labels).sum()), seen + len(labels)
            share = (right + 2) / (seen + 4)  # Agresti and Coull's, which is never 0
            collapsed = seen >= _LEAST_SCORED and 100 * share < parent.score / 2
            if collapsed and share * (1 - share) / seen <= 0.25 / len(parent.correct):
                break
        return 100 * right / seen

    def _batches(
        self, trials: Trials, model: nn.Module, parent: nn.Module
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Every process gets every batch's scores and labels, in the samples' order."""
        own = (
            [x.cpu() for x in (class_scores(output), class_labels(target)) if x is not None]
            for output, target in trials.outputs(model, parent)
        )
        for part in islice(chain(own, repeat([])), self._rounds):
            for scores, labels in filter(None, distributed.gathered(part)):
                yield scores.nan_to_num(), labels
