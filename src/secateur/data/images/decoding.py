"""One encoded image to upright 8-bit pixels, or to an error that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from secateur.errors import SecateurError

MAX_PIXELS = 8192 * 8192

Encoded = Path | bytes


def decode(encoded: Encoded, name: str) -> Image.Image:
    with _opened(encoded, name) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return grey_or_rgb(image)


def decode_mask(path: Path) -> np.ndarray:
    """Each pixel's number. A palette's colours are only for show."""
    with _opened(path, str(path)) as image:
        values = np.atleast_3d(np.array(ImageOps.exif_transpose(image)))
    if values.shape[2] > 2 and (values[..., :3] != values[..., :1]).any():
        raise SecateurError(f"{path}: a mask must hold class numbers, in grey or with a palette, not colours")
    return values[..., 0].astype(np.int32)


def verify(encoded: Encoded, name: str) -> None:
    """Find a damaged file by the cheapest route that its format allows."""
    with _opened(encoded, name) as image:
        if image.format == "PNG":
            image.verify()
        elif image.format != "WEBP":  # opening a WebP has already walked its chunks
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()


def grey_or_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("L", "RGB"):
        return image
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling them
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "P":  # Pillow warns when a palette with transparency goes straight to RGB
        image = image.convert("RGBA")
    return image.convert("RGB")


@contextmanager
def _opened(encoded: Encoded, name: str) -> Iterator[Image.Image]:
    too_large = f"{name}: the image is over the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(BytesIO(encoded) if isinstance(encoded, bytes) else encoded) as image:
            if image.width * image.height > MAX_PIXELS:
                raise SecateurError(too_large)
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise SecateurError(f"{name}: 32-bit or signed pixels have no fixed range; save 8 or 16 bits")
            yield image
    except SecateurError:
        raise
    except Image.DecompressionBombError as error:
        raise SecateurError(too_large) from error
    except UnidentifiedImageError as error:
        raise SecateurError(f"{name}: not an image that Pillow can read") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise SecateurError(f"{name}: unreadable image ({error})") from error
