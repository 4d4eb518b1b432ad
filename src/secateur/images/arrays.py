"""Images that are already pixels: arrays in memory, and `.npz` files."""

import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from secateur.errors import SecateurError
from secateur.images.decoding import MAX_PIXELS
from secateur.images.imageset import ImageSet, Indices
from secateur.images.layout import split_mentioned

_CHANNELS = (1, 3, 4)
_ROLES = {
    "class_names": re.compile(r"classes|(class|label)_names"),
    "images": re.compile(r"arr_0|(.*_)?(x|images?|imgs?|data)(_.*)?"),
    "labels": re.compile(r"arr_1|(.*_)?(y|labels?|targets?)(_.*)?"),
}


class ArrayImages(ImageSet):
    def __init__(
        self,
        source: str,
        pixels: np.ndarray,
        labels: Sequence[int] | np.ndarray | None,
        class_names: Sequence[str] | None,
    ) -> None:
        self._pixels = _channels_last(source, pixels)
        self._scale = _scale_to_bytes(source, pixels)
        super().__init__(source, labels, class_names)

    def __len__(self) -> int:
        return len(self._pixels)

    def name(self, index: int) -> str:
        return f"{self.source}, image {index}"

    def stream(self, indices: Indices) -> Iterator[tuple[int, Image.Image]]:
        for index in self._distinct(indices):
            pixels = self._pixels[index]
            if pixels.dtype != np.uint8:
                pixels = np.rint(pixels * self._scale).astype(np.uint8)
            yield index, Image.fromarray(pixels)

    def check(self, indices: Indices | None = None) -> None:
        """There is nothing to decode, and the shape and range were checked on opening."""

    def _identity(self) -> Iterable[bytes]:
        yield repr(self._pixels.shape).encode()
        yield from (image.tobytes() for image in self._pixels)


def from_arrays(
    pixels: np.ndarray,
    labels: Sequence[int] | np.ndarray | None = None,
    class_names: Sequence[str] | None = None,
) -> ImageSet:
    """Images from an NHW, NHWC or NCHW array."""
    return ArrayImages("the array", pixels, labels, class_names)


def open_npz(path: Path) -> dict[str, ImageSet]:
    arrays = _mapped(path)
    roles: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        role = next((role for role, pattern in _ROLES.items() if pattern.fullmatch(key.lower())), None)
        split = split_mentioned(key) or "all"
        if role and roles[role].setdefault(split, array) is not array:
            raise SecateurError(f"{path}: '{key}' is one of several arrays that could be the {role}")
    if not roles["images"]:
        raise SecateurError(f"{path}: no array called images, x or x_train among {', '.join(arrays)}")
    names = roles["class_names"]["all"].astype(str).tolist() if "all" in roles["class_names"] else None
    labels = {split: np.atleast_1d(array.squeeze()) for split, array in roles["labels"].items()}
    return {
        split: ArrayImages(
            str(path) if split == "all" else f"{path} ({split})", pixels, labels.get(split), names
        )
        for split, pixels in roles["images"].items()
    }


def _mapped(path: Path) -> dict[str, np.ndarray]:
    """NumPy cannot map an array inside an archive, so each is unpacked. The maps outlive their files."""
    try:
        with (
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ):
            return {
                Path(member).stem: np.load(archive.extract(member, folder), mmap_mode="r")
                for member in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise SecateurError(f"{path}: not an .npz of plain arrays ({error})") from error


def _channels_last(source: str, pixels: np.ndarray) -> np.ndarray:
    shape = pixels.shape
    if pixels.ndim == 4 and shape[3] not in _CHANNELS:
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in _CHANNELS or not pixels.size:
        raise SecateurError(f"{source}: images must be an NHW, NHWC or NCHW array, not of shape {shape}")
    if pixels.shape[1] * pixels.shape[2] > MAX_PIXELS:
        raise SecateurError(f"{source}: the images are over the limit of {MAX_PIXELS:,} pixels")
    return pixels[..., 0] if pixels.shape[3] == 1 else pixels[..., :3]


def _scale_to_bytes(source: str, pixels: np.ndarray) -> float:
    if pixels.dtype == np.uint8:
        return 1.0
    if pixels.dtype == np.uint16 and pixels.max() > 255:
        return 255 / 65535
    if pixels.dtype.kind not in "iuf":
        raise SecateurError(f"{source}: pixels must be numbers, not {pixels.dtype}")
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:  # NaN fails this too
        raise SecateurError(f"{source}: pixels must lie in 0..255 or 0..1, but run from {low:g} to {high:g}")
    return 255.0 if high <= 1 else 1.0
