"""Images that are already pixels: arrays in memory, and `.npz` files."""

import re
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from secateur.data.images.decoding import MAX_PIXELS
from secateur.data.images.imageset import ImageSet, Indices, Labels, Names
from secateur.data.images.layout import split_mentioned, split_named
from secateur.errors import SecateurError

_CHANNELS = (1, 3, 4)
_ROLES = {
    "class names": re.compile(r"classes|(class|label|target)_names"),
    "images": re.compile(r"arr_0|x|images?|imgs?|data"),
    "labels": re.compile(r"arr_1|y|(image_)?labels?|targets?"),
}


class ArrayImages(ImageSet):
    def __init__(self, source: str, pixels: np.ndarray, labels: Labels, class_names: Names) -> None:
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


def from_arrays(pixels: np.ndarray, labels: Labels = None, class_names: Names = None) -> ImageSet:
    """Images from an NHW, NHWC or NCHW array."""
    return ArrayImages("the array", pixels, labels, class_names)


def open_npz(path: Path) -> dict[str, ImageSet]:
    arrays = _mapped(path)
    names = arrays["class names"]["all"].astype(str).tolist() if "all" in arrays["class names"] else None
    labels = {split: _class_column(array) for split, array in arrays["labels"].items()}
    if orphans := labels.keys() - arrays["images"].keys():
        raise SecateurError(
            f"{path}: the labels of '{min(orphans)}' have no images; name them like x_val, y_val"
        )
    return {
        split: ArrayImages(
            str(path) if split == "all" else f"{path} ({split})", pixels, labels.get(split), names
        )
        for split, pixels in arrays["images"].items()
    }


def _mapped(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """The arrays by role and split. NumPy cannot map one inside an archive, so each is unpacked."""
    arrays: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    try:
        with (
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,  # the maps outlive their files
        ):
            members = {Path(member).stem: member for member in archive.namelist()}
            for key, member in members.items():
                role, split = _role(key), split_mentioned(key) or "all"
                if role is None:
                    continue
                if split in arrays[role]:
                    raise SecateurError(f"{path}: '{key}' is one of several arrays that could be the {role}")
                arrays[role][split] = np.load(archive.extract(member, folder), mmap_mode="r")
    except SecateurError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise SecateurError(f"{path}: not an .npz of plain arrays ({error})") from error
    if not arrays["images"]:
        raise SecateurError(f"{path}: no array called images, x or x_train among {', '.join(members)}")
    return arrays


def _role(key: str) -> str | None:
    name = "_".join(word for word in key.lower().split("_") if not split_named(word))
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(name)), None)


def _class_column(labels: np.ndarray) -> np.ndarray:
    """Keras keeps labels as a column, or one-hot."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return labels.argmax(1)
    return labels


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
    if np.isnan(low):
        raise SecateurError(f"{source}: the pixels hold NaN")
    if not 0 <= low <= high <= 255:
        raise SecateurError(f"{source}: pixels must lie in 0..255 or 0..1, but run from {low:g} to {high:g}")
    return 255.0 if high <= 1 else 1.0
