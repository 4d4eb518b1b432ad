"""Accuracy of many cuts of one model, from cached activations and no more samples than the verdict needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur import distributed
from secateur.data import Samples
from secateur.graph import Placement
from secateur.graph.trials import Trials
from secateur.tasks.classification.labels import class_labels, class_scores
from secateur.tasks.classification.predictions import evaluate
from secateur.tasks.scoring import ROUNDING, Scored, Scorer

_CLEAR_MARGIN = 0.5
_PROBED = 256
"""The samples that every trial scores, whatever its verdict."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Classified(Scored):
    """Its harm is the KL divergence from its parent."""

    margins: torch.Tensor
    probe: torch.Tensor
    """The log-probabilities of the first samples."""


class AccuracyScorer(Scorer):
    def __init__(self, val: Samples, original: nn.Module, like: nn.Module | None) -> None:
        # A rejection is certain sooner if the samples that are hardest for a like model come first.
        if like is not None and len(found := evaluate(like, val)) == len(val):
            margins = found.top_probabilities[:, 0] * found.correct
            val = val[np.argsort(margins.numpy(), kind="stable")]
        size = min(Placement.of(original).pass_size(val.example(1)), val.largest_batch or len(val))
        self._trials, self._count = Trials(val, size), len(val)
        self._spans = [slice(start, start + size) for start in range(0, len(val), size)]
        self._rounds = max(distributed.gathered(len(self._trials)))

    def __call__(
        self, model: nn.Module, parent: _Classified | None = None, tolerance: float = math.inf
    ) -> Scored:
        margins, probe = torch.empty(0), []
        for scores, labels in self._batches(model, parent.model if parent else model):
            if len(margins) < _PROBED:
                probe.append(scores.nan_to_num().log_softmax(1))
            margins = torch.cat([margins, _margins(scores, labels)])
            count = len(parent.margins if parent else margins)
            score = 100 * (count - int((margins <= 0).sum())) / count
            if parent and len(margins) >= _PROBED and parent.score - score > tolerance + ROUNDING:
                break
        own = torch.cat(probe)
        wanted = own if parent is None else parent.probe
        harm = float(F.kl_div(own, wanted, reduction="batchmean", log_target=True))
        return _Classified(model, score, harm, margins=margins, probe=own)

    def curve(self, cut: Callable[[int], nn.Module], count: int, parent: _Classified) -> list[float]:
        """By bisection. A sample that two cuts both get clearly right, or wrong, is so for those between."""
        if not count or len(parent.margins) != self._count:
            return super().curve(cut, count, parent)
        margins = {-1: parent.margins}

        def score(place: int, chosen: torch.Tensor, guess: torch.Tensor) -> None:
            margins[place] = guess.clone()
            found = self._batches(cut(place), parent.model, chosen) if chosen.any() else ()
            for (scores, labels), span in zip(found, self._spans, strict=False):
                if scores is not None:
                    rows = slice(None) if len(scores) == len(labels) else chosen[span]
                    margins[place][span][rows] = _margins(scores, labels[rows])

        score(count - 1, torch.ones(self._count, dtype=torch.bool), parent.margins)
        gaps = [(-1, count - 1)]
        for low, high in gaps:
            if (middle := (low + high) // 2) > low:
                ends = torch.stack([margins[low], margins[high]])
                is_clear = (ends > _CLEAR_MARGIN).all(0) | (ends < -_CLEAR_MARGIN).all(0)
                score(middle, ~is_clear, ends.mean(0))
                gaps += [(low, middle), (middle, high)]
        return [100 * int((margins[place] > 0).sum()) / self._count for place in range(count)]

    def _batches(
        self, model: nn.Module, parent: nn.Module, chosen: torch.Tensor | None = None
    ) -> Iterator[tuple[Any, torch.Tensor]]:
        """Every process gets every batch's scores and labels, in the samples' order."""
        own = (
            tree_map_only(torch.Tensor, torch.Tensor.cpu, (class_scores(output), class_labels(target)))
            for output, target in self._trials.outputs(model, parent, chosen)
        )
        for part in islice(chain(own, repeat(())), self._rounds):
            yield from filter(None, distributed.gathered(part))


def _margins(scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The log-odds of the true class against the likeliest other. They are positive where it wins."""
    scores, labels = scores.float().nan_to_num(), labels[:, None]
    lead = scores.gather(1, labels) - scores.scatter(1, labels, -torch.inf).amax(1, keepdim=True)
    return torch.where(scores.argmax(1, keepdim=True) == labels, lead.clamp(min=1e-6), lead).flatten()
