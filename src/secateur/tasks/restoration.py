"""Denoising, super-resolution and the like, scored by the mean of each image's PSNR."""

import math
from typing import Any

import torch
from PIL import Image
from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.tasks import pictures
from secateur.tasks.base import Loss
from secateur.tasks.outputs import floats_in
from secateur.tasks.predictive import Model, Predictive, Size

_USUAL_ERROR = 10 ** (-30 / 20)
"""A change matters beside the model's own error, which is about 30 dB, and not beside the image."""
_MOST_DECIBELS = 100
_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


class Restoration(Predictive[torch.Tensor]):
    """The first output is an image, and so is the target."""

    name, metric, unit = "restoration", "PSNR", "dB"
    needs_labels = True  # against itself, the original's is infinite
    distorts = False  # resampling would smooth the very noise that it is to remove

    def __init__(self, pixel_range: tuple[float, float] | None = None) -> None:
        """Black and white. By default, the likeliest of 0 to 1, -1 to 1 and 0 to 255."""
        if pixel_range is not None and not pixel_range[0] < pixel_range[1]:
            raise SecateurError(f"pixel_range must be black and then white, as in (0, 1), not {pixel_range}")
        self._asked = pixel_range

    @classmethod
    def suits(cls, model: nn.Module, output: Any, example: Batch, targets: list[Any]) -> bool:
        """Three channels out, or one for one, rule out a depth map or a matte."""
        image, given = next(iter(floats_in(output)), torch.empty(0)), example.inputs[0]
        is_image = image.ndim == given.ndim == 4 and image.shape[1] in {1, 3} & {3, given.shape[1]}
        return is_image and any(_are_images(x) and x.shape[1:] == image.shape[1:] for x in targets)

    def adapt(self, model: Model, example: Batch) -> None:
        image = next(iter(floats_in(try_out(model, example, "data"))), None)
        if image is None or image.ndim != 4:
            raise SecateurError("restoration needs an output of (batch, channels, height, width)")
        seen = example.target if _are_images(example.target) else image
        self.black, self.white = self._asked or _RANGES[2 if seen.max() > 16 else int(seen.min() < -0.5)]

    def features(self, output: Any, wanted: Any) -> list[torch.Tensor]:
        image = floats_in(output)[0].float()
        return [image / ((self.white - self.black) * _USUAL_ERROR * image[0].numel() ** 0.5)]

    def loss(self, model: nn.Module, example: Batch) -> Loss | None:
        return self.user_loss or (self._harm if _are_images(example.target) else None)

    def predictions(self, output: Any, seen: Size, given: Size) -> list[torch.Tensor]:
        return list(floats_in(output)[0].float().cpu())

    def truths(self, target: Any) -> list[torch.Tensor] | None:
        return list(target.float().cpu()) if _are_images(target) else None

    def tally(self, prediction: torch.Tensor, truth: torch.Tensor) -> float:
        if prediction.shape != truth.shape:
            raise SecateurError(
                f"the model gives {list(prediction.shape)} for a target of {list(truth.shape)}"
            )
        error = float((prediction - truth).square().mean()) / (self.white - self.black) ** 2
        return -10 * math.log10(max(error, 10 ** (-_MOST_DECIBELS / 10)))

    def drawn(
        self, image: Image.Image, prediction: torch.Tensor, names: list[str] | None
    ) -> Image.Image | None:
        pixels = 255 * (prediction - self.black) / (self.white - self.black)
        return pictures.of_pixels(pixels) if len(pixels) in (1, 3) else None


def _are_images(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.is_floating_point() and target.ndim == 4
