"""Samples and outputs as pictures."""

import base64
import colorsys
import io
from itertools import chain

import torch
from PIL import Image

from secateur.data import Samples
from secateur.data.images import ImageDataset
from secateur.wording import without_folders

_GOLDEN = 0.618034


def of_sample(samples: Samples, row: int) -> tuple[str, Image.Image | None]:
    """Its name, and its input if that is an image."""
    index = int(samples.indices[row])
    if isinstance(dataset := samples.dataset, ImageDataset):
        return without_folders(dataset.images.name(index)), of_pixels(dataset.pixels([index])[0])
    values = samples.fetch([row]).rows()[0][0].float().cpu()
    if values.ndim != 3 or len(values) not in (1, 3):
        return f"sample {index}", None
    stretched = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    return f"sample {index}", of_pixels(255 * stretched)


def of_pixels(pixels: torch.Tensor) -> Image.Image:
    """From CHW, on a scale of 0 to 255."""
    return Image.fromarray(
        pixels.float().round().clamp(0, 255).byte().expand(3, -1, -1).permute(1, 2, 0).numpy()
    )


def colour(label: int) -> tuple[int, ...]:
    """Neighbouring classes get hues that are far apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * _GOLDEN % 1, 0.85, 0.95))


def with_palette(mask: Image.Image) -> Image.Image:
    """Its numbers stay. The first class is black."""
    (mask := mask.convert("L")).putpalette([0, 0, 0, *chain.from_iterable(map(colour, range(1, 256)))])
    return mask


def embedded(image: Image.Image, side: int) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "WEBP", quality=90)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
