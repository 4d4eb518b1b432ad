"""Detection, scored by mAP50-95 in percent.

    harm = Σ over candidates of ‖Δ√scores‖² + w · best score · ‖Δcorners / box's size‖², over Σ scores

Nearly all candidates are background, and a plain squared error would spend its care on their coordinates.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from secateur.data import Batch, has_boxes
from secateur.errors import SecateurError, first_line
from secateur.graph import try_out
from secateur.tasks import pictures
from secateur.tasks.base import Loss
from secateur.tasks.classification.mistakes import class_name
from secateur.tasks.detection.boxes import BOX_WEIGHT, Boxes, detections, mismatch, relative, root
from secateur.tasks.detection.decoders import DECODERS, Decode, Decoder, decoder_name
from secateur.tasks.detection.precision import AveragePrecision
from secateur.tasks.predictive import Model, Predictive, Size, size_of

CONFIDENT = 0.25
"""A detection with this score is shown, and stands in for a label."""
_MOVED_WEIGHT, _DOUBT_WEIGHT = 0.3, 2.3


class Detection(Predictive[Boxes]):
    """A target has, for each image, a mapping with `boxes` (corners in pixels) and `labels`."""

    name, metric, useless = "detection", "mAP50-95", 0.5
    follows_size = is_sparse = True

    def __init__(self, decode: Decode | str | None = None) -> None:
        """`decode(output)` gives corners in pixels and scores, before suppression.

        They are (batch, candidates, 4) and (batch, candidates, classes). Known libraries need none.
        """
        if not (decode is None or callable(decode) or decode in DECODERS):
            raise SecateurError(
                f"decode must be a function or one of {', '.join(DECODERS)}, not {decode!r:.60}"
            )
        self.decode = decode

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        return _is_final(output) or decoder_name(model, output) is not None

    def adapt(self, model: Model, example: Batch) -> None:
        output, self._size = try_out(model, example, "data"), size_of(example)
        self.decode = self.decode or decoder_name(model, output)
        self._decoder, self.classes = None, None
        if self.decode is not None:
            self._decoder = DECODERS[self.decode] if isinstance(self.decode, str) else Decoder(self.decode)
            classes = _checked(self._decoder.decode, output, example.size)
            self.classes = None if self._decoder.is_ranked else classes
        elif not _is_final(output):
            raise SecateurError(
                "cannot tell which of this detector's outputs are boxes and which are scores; "
                "give `Detection(decode)`, or --decode FILE.py:NAME"
            )
        elif isinstance(model, nn.Module):
            self.takes_targets = "targets" in inspect.signature(model.forward).parameters

    def features(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        found, was = (self._candidates(x, self._size) for x in (output, wanted))
        scale = (1 + sum(scores.detach().sum() for _, scores in was) / sum(len(x) for x, _ in was)) ** -0.5
        features = []
        for (corners, scores), (like, sureness) in zip(found, was, strict=True):
            weights = (BOX_WEIGHT * sureness.detach().amax(-1, True).relu()).sqrt()
            features += [scale * root(scores), scale * weights * relative(corners, like.detach())]
        return features

    def distance(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        if self._decoder is None or self._decoder.is_ranked:
            return [self._mismatch(output, wanted, self._size, self._size)]
        return super().distance(output, wanted)

    def shrinking(
        self, output: Any, wanted: Any, small: Batch, whole: Batch, noise: torch.Generator
    ) -> torch.Tensor:
        """Any other view moves boxes about, and does no harm. A loss of confidence follows that of mAP."""
        seen, given = size_of(small), size_of(whole)
        now, was = (
            sum(x.scores.square().sum() for x in self._detections(*own, given))
            for own in ((output, seen), (wanted, given))
        )
        moved = _MOVED_WEIGHT * self._mismatch(output, wanted, seen, given)
        return whole.size * moved.maximum(_DOUBT_WEIGHT * torch.as_tensor((was - now) / (was + 1)))

    def call(self, model: nn.Module, batch: Batch, wanted: Any = None) -> Any:
        """With no labels, the teacher's detections stand in."""
        if not self.takes_targets:
            return batch.run(model)
        if has_boxes(targets := batch.target):
            return model(*batch.args, **batch.kwargs, targets=list(targets))
        sure = (
            (x, (x["scores"] > CONFIDENT) & (x["boxes"][:, 2:] > x["boxes"][:, :2]).all(1)) for x in wanted
        )
        return model(*batch.args, **batch.kwargs, targets=[_as_target(*pair) for pair in sure])

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        return self.user_loss or (_total if self.takes_targets and has_boxes(example.target) else None)

    def distillation_loss(self, output: Any, wanted: Any) -> torch.Tensor | float:
        return _total(output) if self.takes_targets else super().distillation_loss(output, wanted)

    def wants_hints(self, output: Any) -> bool:
        return True

    def predictions(self, output: Any, seen: Size, given: Size) -> list[Boxes]:
        return [Boxes(*(x.cpu() for x in boxes)) for boxes in self._detections(output, seen, given)]

    def truths(self, target: Any) -> list[Boxes] | None:
        if not (has_boxes(target) and all("labels" in own for own in target)):
            return None
        return [Boxes(*(x.cpu() for x in Boxes.of(own))) for own in target]

    def as_truth(self, prediction: Boxes) -> Boxes:
        return prediction.among(prediction.scores > CONFIDENT)

    def tally(self, prediction: Boxes, truth: Boxes) -> tuple[Boxes, Boxes]:
        return prediction, truth

    def figure(self, tallies: list[Any]) -> Callable[[np.ndarray], float]:
        return AveragePrecision(tallies)

    def drawn(self, image: Image.Image, prediction: Boxes, names: list[str] | None) -> Image.Image:
        draw = ImageDraw.Draw(image := image.convert("RGB"))
        for (left, top, right, bottom), score, label in zip(
            *(x.tolist() for x in self.as_truth(prediction)), strict=True
        ):
            colour, caption = pictures.colour(label), f"{class_name(names, label)} {score:.0%}"
            draw.rectangle(
                (left, top, max(left, right), max(top, bottom)), outline=colour, width=1 + image.width // 256
            )
            draw.text(
                (max(left, 0) + 3, max(top, 0) + 2), caption, colour, stroke_width=1, stroke_fill="black"
            )
        return image

    def _candidates(self, output: Any, size: Size) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Corners in pixels, and scores: of the whole batch, or of each image as a batch of one."""
        if self._decoder is None:
            return [(x["boxes"][None], x["scores"][None, :, None]) for x in output]
        corners, scores = (x.float() for x in self._decoder.decode(output))
        return [
            (corners * corners.new_tensor(size[::-1] * 2) if self._decoder.in_shares else corners, scores)
        ]

    def _detections(self, output: Any, seen: Size, given: Size) -> list[Boxes]:
        if self._decoder is None:
            return list(map(Boxes.of, output))
        ((corners, scores),) = self._candidates(output, seen)
        corners = corners * corners.new_tensor(given[::-1] * 2) / corners.new_tensor(seen[::-1] * 2)
        return [
            detections(*own, suppress=self._decoder.suppresses) for own in zip(corners, scores, strict=True)
        ]

    def _mismatch(self, output: Any, wanted: Any, seen: Size, given: Size) -> torch.Tensor:
        found, was = self._detections(output, seen, given), self._detections(wanted, given, given)
        total = torch.stack(list(map(mismatch, found, was, strict=True))).sum()
        return total / sum(1 + boxes.scores.sum() for boxes in was)


def _is_final(output: Any) -> bool:
    """It has suppressed its own candidates."""
    return bool(has_boxes(output) and output and {"scores", "labels"} <= output[0].keys())


def _checked(decode: Decode, output: Any, batch_size: int) -> int:
    """The number of classes."""
    try:
        corners, scores = decode(output)
        fits = scores.ndim == 3 and corners.shape == (batch_size, scores.shape[1], 4)
    except Exception as error:  # the user's own code
        raise SecateurError(f"decode fails on the model's output: {first_line(error)}") from error
    if not fits:
        raise SecateurError(
            "decode must give (batch, candidates, 4) and (batch, candidates, classes), "
            f"not {tuple(corners.shape)} and {tuple(scores.shape)}"
        )
    if scores.min() < 0 or scores.max() > 1:
        raise SecateurError("decode must give scores from 0 to 1, so apply the sigmoid or softmax in it")
    return scores.shape[2]


def _as_target(found: dict[str, torch.Tensor], kept: torch.Tensor) -> dict[str, torch.Tensor]:
    target = {key: values[kept] for key, values in found.items()}
    return target | ({"masks": (target["masks"][:, 0] > 0.5).byte()} if "masks" in target else {})


def _total(losses: dict[str, torch.Tensor], _: Any = None) -> torch.Tensor:
    return torch.stack(list(losses.values())).sum()
