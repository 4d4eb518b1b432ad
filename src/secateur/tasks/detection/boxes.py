"""One image's boxes: from candidates to detections, and how far two sets of them are apart."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_LEAST_SCORE = 0.001
_MOST_SUPPRESSED = 3000
_MOST_DETECTIONS = 100
_SUPPRESSING_OVERLAP = 0.65
_MATCHING_OVERLAP = 0.5
_TINY = 1e-6
BOX_WEIGHT = 8.0
"""Of a sure box's corners moving by its own size, beside its score falling to zero."""


class Boxes(NamedTuple):
    corners: torch.Tensor
    scores: torch.Tensor
    """A label's is 1, or 0 for a crowd, in which nothing counts."""
    labels: torch.Tensor

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Boxes:
        """From torchvision's form, for targets and detections alike."""
        corners, labels = fields["boxes"].reshape(-1, 4).float(), fields["labels"].flatten().long()
        crowds = torch.as_tensor(fields.get("iscrowd", torch.zeros_like(labels))).to(corners)
        return cls(corners, fields.get("scores", 1 - crowds).float(), labels)

    def among(self, rows: Any) -> Boxes:
        return Boxes(*(column[rows] for column in self))


def detections(corners: torch.Tensor, scores: torch.Tensor, *, suppress: bool) -> Boxes:
    """The best of one image's candidates. Each may stand for several classes, as is usual for COCO."""
    from torchvision.ops import batched_nms

    rows, labels = (scores > _LEAST_SCORE).nonzero().T
    found = Boxes(corners[rows], scores[rows, labels], labels)
    found = found.among(found.scores.argsort(descending=True, stable=True)[:_MOST_SUPPRESSED])
    kept = batched_nms(*found, _SUPPRESSING_OVERLAP) if suppress else torch.arange(len(found.scores))
    return found.among(kept[:_MOST_DETECTIONS])


def root(scores: torch.Tensor) -> torch.Tensor:
    """The squared change of this is the Hellinger distance: for a small one, the KL divergence."""
    return (scores.relu() + _TINY).sqrt()


def relative(corners: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In units of the other boxes' own widths and heights."""
    return corners / (like[..., 2:] - like[..., :2]).abs().clamp(min=2).tile(2)


def mismatch(ours: Boxes, theirs: Boxes) -> torch.Tensor:
    """The harm between detections that do not line up, each being held to its like among the others."""
    return (_missed(ours, theirs) + _missed(theirs, ours)) / 2


def _missed(found: Boxes, wanted: Boxes) -> torch.Tensor:
    from torchvision.ops import box_iou

    if not len(found.scores):
        return wanted.scores.sum()
    overlaps = box_iou(wanted.corners, found.corners).nan_to_num() * (wanted.labels[:, None] == found.labels)
    fit, rows = (overlaps * (overlaps > _MATCHING_OVERLAP) * root(found.scores)).max(1)
    match = found.among(rows)
    moved = relative(match.corners - wanted.corners, wanted.corners).square().sum(1)
    harm = (root(match.scores) - root(wanted.scores)).square() + BOX_WEIGHT * wanted.scores * moved
    return torch.where(fit > 0, harm.minimum(wanted.scores), wanted.scores).sum()
