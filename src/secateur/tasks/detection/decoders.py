"""What the libraries' detectors give. Each decoder reads an exported file's bare tensors too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from secateur.data import tensors_in

Decode = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Decoder:
    decode: Decode
    suppresses: bool = True
    """False where each object gets one candidate."""
    in_shares: bool = False
    """Whether the corners are shares of the input's sides, and not pixels."""
    is_ranked: bool = False
    """Whether it gives only its best candidates, so that two models' rows do not line up."""


def _corners(boxes: torch.Tensor) -> torch.Tensor:
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def _ultralytics(output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    rows = tensors_in(output)[0].mT
    return _corners(rows[..., :4]), rows[..., 4:]


def _ultralytics_end2end(output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    corners, scores, labels = tensors_in(output)[0].split((4, 1, 1), -1)
    return corners, scores * F.one_hot(labels[..., 0].round().long().relu())


def _detr(output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The last class stands for no object."""
    logits, boxes, *_ = tensors_in(output)
    return _corners(boxes), logits.softmax(-1)[..., :-1]


def _focal_detr(output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    logits, boxes, *_ = tensors_in(output)
    return _corners(boxes), logits.sigmoid()


DECODERS = {
    "ultralytics": Decoder(_ultralytics),
    "ultralytics-end2end": Decoder(_ultralytics_end2end, suppresses=False, is_ranked=True),
    "detr": Decoder(_detr, suppresses=False, in_shares=True),
    "focal-detr": Decoder(_focal_detr, suppresses=False, in_shares=True),
}


def decoder_name(model: Any, output: Any) -> str | None:
    if isinstance(output, Mapping) and list(output)[:2] == ["logits", "pred_boxes"]:
        labels = getattr(getattr(model, "config", None), "num_labels", None)
        return "focal-detr" if output["logits"].shape[-1] == labels else "detr"
    return None
