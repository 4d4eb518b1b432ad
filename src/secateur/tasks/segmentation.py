"""Semantic segmentation, scored by mean intersection over union, in percent.

The harm is the Hellinger distance between each pixel's class probabilities. For a small change that is the
KL divergence, and for a large one it is bounded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from secateur.data import Batch
from secateur.data.images.annotations import UNLABELLED
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.tasks import pictures
from secateur.tasks.base import Loss
from secateur.tasks.outputs import floats_in
from secateur.tasks.predictive import Model, Predictive, Size

_TEMPERATURE = 2.0
"""Softened, so that a pixel counts before it is about to flip."""
_TINY = 1e-6


class Segmentation(Predictive[torch.Tensor]):
    """The first map among the outputs has a score for each class, or one for the foreground.

    A target has a class for each pixel. 255, or a negative number, marks a pixel that does not count.
    """

    name, metric, follows_size = "segmentation", "mIoU", True

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        if (scores := _first_map(output)) is None:
            return False
        is_torchvision = type(model).__module__.startswith("torchvision.models.segmentation")
        if is_torchvision or type(output).__name__ == "SemanticSegmenterOutput":
            return True
        masks = [x for x in targets if _masks(x) is not None]
        return any(not x.is_floating_point() or scores.shape[1] == 1 for x in masks)

    def adapt(self, model: Model, example: Batch) -> None:
        if (scores := _first_map(try_out(model, example, "data"))) is None:
            raise SecateurError("segmentation needs an output of (batch, classes, height, width)")
        self.classes = max(2, scores.shape[1])
        self._gives_probabilities = bool(scores.min() >= 0 and scores.max() <= 1)

    def features(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        logits = _resized(self._logits(output), _scores(wanted).shape[2:])
        return [
            ((logits / _TEMPERATURE).log_softmax(1) / 2).exp()
            * (2 * _TEMPERATURE / logits[0, 0].numel() ** 0.5)
        ]

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        return self.user_loss or (None if _masks(example.target) is None else self._cross_entropy)

    def predictions(self, output: Any, seen: Size, given: Size) -> list[torch.Tensor]:
        return list(self._logits(output))

    def truths(self, target: Any) -> list[torch.Tensor] | None:
        return None if (masks := _masks(target)) is None else list(self._known(masks))

    def as_truth(self, prediction: torch.Tensor) -> torch.Tensor:
        return prediction.argmax(0)

    def tally(self, prediction: torch.Tensor, truth: torch.Tensor) -> np.ndarray:
        """Each class's intersection and union."""
        truth = truth.to(prediction.device)
        found, truth = mask_of(prediction, truth.shape)[truth >= 0], truth[truth >= 0]
        both, ours, theirs = (
            x.bincount(minlength=self.classes) for x in (found[found == truth], found, truth)
        )
        return torch.stack([both, ours + theirs - both]).numpy(force=True)

    def figure(self, tallies: list[Any]) -> Callable[[np.ndarray], float]:
        def mean_iou(counted: np.ndarray) -> float:
            both, either = np.array(tallies)[counted].sum(0)
            return 100 * float(np.mean(both[either > 0] / either[either > 0])) if either.any() else np.nan

        return mean_iou

    def drawn(self, image: Image.Image, prediction: torch.Tensor, names: list[str] | None) -> Image.Image:
        mask = Image.fromarray(mask_of(prediction, image.size[::-1]).byte().numpy(force=True))
        return Image.blend(image, pictures.with_palette(mask).convert("RGB"), 0.5)

    def _logits(self, output: Any) -> torch.Tensor:
        scores = _scores(output).float()
        if not self._gives_probabilities:
            return F.pad(scores, (0, 0, 0, 0, 1, 0)) if scores.shape[1] == 1 else scores
        return ((torch.cat([1 - scores, scores], 1) if scores.shape[1] == 1 else scores).relu() + _TINY).log()

    def _known(self, masks: torch.Tensor) -> torch.Tensor:
        """With -1 for a pixel that does not count."""
        masks = masks.long()
        strays = masks[(masks >= self.classes) & (masks != UNLABELLED)]
        if len(strays) and not (self.user_metric or self.user_loss):  # those may give it a meaning
            raise SecateurError(f"a mask has the class {int(strays[0])}, but the model has {self.classes}")
        return masks.masked_fill((masks < 0) | (masks >= self.classes), -1)

    def _cross_entropy(self, output: Any, target: Any) -> torch.Tensor:
        masks = torch.stack(self.truths(target) or [])
        logits = _resized(self._logits(output), masks.shape[1:])
        return F.cross_entropy(logits, masks, ignore_index=-1, reduction="sum") / (masks >= 0).sum().clamp(
            min=1
        )


def mask_of(logits: torch.Tensor, size: Size) -> torch.Tensor:
    return _resized(logits[None], size)[0].argmax(0)


def _first_map(output: Any) -> torch.Tensor | None:
    return next((x for x in floats_in(output) if x.ndim == 4), None)


def _scores(output: Any) -> torch.Tensor:
    scores = _first_map(output)
    assert scores is not None  # `adapt` has seen one
    return scores


def _resized(logits: torch.Tensor, size: Size) -> torch.Tensor:
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")


def _masks(target: Any) -> torch.Tensor | None:
    """As (batch, height, width)."""
    if not isinstance(target, torch.Tensor) or target.ndim < 3:
        return None
    masks = target.squeeze(1) if target.ndim == 4 else target
    return (
        masks
        if masks.ndim == 3 and (not masks.is_floating_point() or masks.eq(masks.round()).all())
        else None
    )
