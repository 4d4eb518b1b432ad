"""Other views of the same images, for when there are few."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from secateur.data import Batch

View = Callable[[Batch], Batch]

# The share of each side that is seen, and the shift across and down. A negative share mirrors.
_WINDOWS = (
    (-1, 0.05, 0.04),
    (0.75, -0.2, 0.1),
    (-1.3, -0.1, -0.2),
    (-0.7, 0.25, -0.15),
    (1.2, 0.15, 0.3),
    (0.9, 0.1, -0.1),
    (-0.85, -0.15, 0.2),
)


def views(count: int) -> list[View]:
    """At most this many, besides the images as they are."""
    return [partial(Batch.map_inputs, change=partial(_through, *window)) for window in _WINDOWS[:count]]


def _through(share: float, across: float, down: float, images: torch.Tensor) -> torch.Tensor:
    window = images.new_tensor([[share, 0, across], [0, abs(share), down]]).expand(len(images), -1, -1)
    grid = F.affine_grid(window, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
