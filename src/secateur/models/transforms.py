"""Our preprocessing, measured against a library's own transform."""

from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
import torch
from PIL import Image

from secateur.data.images import Preprocessing

Transform = Callable[[Image.Image], torch.Tensor]

_TOLERANCE = 1 / 255  # on average: libraries' filters round differently


def measured(transform: Transform, channels: int) -> Preprocessing:
    """The size, normalisation and channel order that `transform` gives to images of one colour."""
    mode = "L" if channels == 1 else "RGB"
    outputs = [transform(Image.new(mode, (64, 64), name)).double() for name in ("black", "white", "red")]
    _, height, width = outputs[0].shape
    black, white, red = (output[:, height // 2, width // 2] for output in outputs)
    std = 1 / (white - black)
    mean = -black * std
    bgr = bool(((red - black) * std).argmax() == 2)
    # Six digits undo float32's rounding.
    means, stds = (tuple(float(f"{x:.6g}") + 0 for x in (v.flip(0) if bgr else v)) for v in (mean, std))
    return Preprocessing((height, width), mean=means, std=stds, bgr=bgr)


def first_matching(candidates: Iterable[Preprocessing], transform: Transform) -> Preprocessing | None:
    """None leaves the user to give the preprocessing, as for a model of their own."""
    return next((ours for ours in candidates if _matches(ours, transform)), None)


def _matches(ours: Preprocessing, transform: Transform) -> bool:
    side = max(ours.size) // 4 + 1
    for shape in ((5 * side, 7 * side), (7 * side, 5 * side)):
        noise = np.random.default_rng(0).integers(32, 224, (*shape, ours.channels), np.uint8)
        probe = Image.fromarray(noise.squeeze())
        if not _distance(ours.normalise(ours.pixels(probe)), transform(probe)) * max(ours.std) < _TOLERANCE:
            return False
    return True


def _distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """From the middle of `theirs`, which for detection and segmentation keeps the image's shape.

    Libraries round an odd margin either way, so a pixel's shift is allowed.
    """
    height, width = (side - 2 for side in ours.shape[1:])
    top, left = (theirs.shape[1] - height) // 2, (theirs.shape[2] - width) // 2
    if min(top, left) != 1:
        return np.inf
    middle = theirs[:, top : top + height, left : left + width]
    shifted = (ours[:, y : y + height, x : x + width] for y, x in product(range(3), repeat=2))
    return min(float((part - middle).abs().mean()) for part in shifted)
