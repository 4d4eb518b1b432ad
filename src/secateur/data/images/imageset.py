"""What every source of images offers."""

import hashlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from secateur.data.images.decoding import Encoded, decode, verify
from secateur.errors import SecateurError
from secateur.progress import track

Indices = Sequence[int] | np.ndarray | torch.Tensor
Labels = Sequence[int] | Sequence[str] | np.ndarray | None
Names = Sequence[str] | None


class ImageSet(ABC):
    """Images in a fixed order. `labels` index `class_names`, or are bare class numbers if it is None."""

    def __init__(self, source: str, labels: Labels = None, class_names: Names = None) -> None:
        self.source = source
        self.class_names = None if class_names is None else list(class_names)
        self.labels = None if labels is None else self._numbered(np.asarray(labels))

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Where a person would look for this image."""

    @abstractmethod
    def stream(self, indices: Indices) -> Iterator[tuple[int, Image.Image]]:
        """Each distinct index with its image, in the order that is fastest, one image in memory at a time."""

    @abstractmethod
    def check(self, indices: Indices | None = None) -> None:
        """Name an unreadable or oversized image now, rather than hours into a run."""

    @abstractmethod
    def _identity(self) -> Iterable[bytes]:
        """Cheap facts that change when the images do."""

    @property
    def class_count(self) -> int:
        assert self.labels is not None
        return len(self.class_names or ()) or int(self.labels.max()) + 1

    def hold_out(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices that stay, and `count` others: each class's last images, in proportion to its size."""
        assert self.labels is not None
        sizes, by_class = np.bincount(self.labels), np.argsort(self.labels, kind="stable")
        if not 0 <= count <= (most := len(self) - np.count_nonzero(sizes)):
            raise SecateurError(f"hold_out must be from 0 to {most}, which leaves an image of each class")
        size = sizes[self.labels[by_class]]
        from_end = sizes.cumsum()[self.labels[by_class]] - np.arange(len(self))
        # Sainte-Laguë's apportionment, in which a class's first image never has its turn.
        turns = by_class[np.argsort(np.where(from_end < size, (from_end - 0.5) / size, 1), kind="stable")]
        return np.sort(turns[count:]), np.sort(turns[:count])

    def read(self, indices: Indices) -> list[Image.Image]:
        images = dict(self.stream(indices))
        return [images[int(index)] for index in indices]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.class_names).encode())
        if self.labels is not None:
            digest.update(self.labels.tobytes())
        for fact in self._identity():
            digest.update(fact)
        return digest.hexdigest()

    def _distinct(self, indices: Indices) -> list[int]:
        distinct = sorted(set(map(int, indices)))
        if distinct and not 0 <= distinct[0] <= distinct[-1] < len(self):
            raise IndexError(f"{self.source} has {len(self)} images")
        return distinct

    def _numbered(self, labels: np.ndarray) -> np.ndarray | None:
        if labels.shape != (len(self),):
            raise SecateurError(f"{self.source}: {len(self)} images, but labels of shape {labels.shape}")
        if labels.dtype.kind in "US":
            names, labels = np.unique(labels.astype(str), return_inverse=True)
            self.class_names = names.tolist()
        if labels.dtype.kind not in "biuf":
            raise SecateurError(f"{self.source}: each label must be one class number or name")
        if (labels == -1).all():  # how Hugging Face marks a split whose labels are withheld
            return None
        limit = np.inf if self.class_names is None else len(self.class_names)
        valid = (labels >= 0) & (labels < limit) & (labels == labels.astype(float).round())
        if not valid.all():
            index = int(valid.argmin())
            raise SecateurError(f"{self.name(index)}: the label {labels[index]} is not a class")
        return labels.astype(np.int64)


class EncodedImages(ImageSet):
    """Images that are stored as JPEG, PNG and the like."""

    @abstractmethod
    def _encoded(self, indices: list[int]) -> Iterator[tuple[int, Encoded]]:
        """The stored form of each of these ascending indices."""

    def stream(self, indices: Indices) -> Iterator[tuple[int, Image.Image]]:
        for index, encoded in self._encoded(self._distinct(indices)):
            yield index, decode(encoded, self.name(index))

    def check(self, indices: Indices | None = None) -> None:
        chosen = self._distinct(range(len(self)) if indices is None else indices)
        # Our own limit is lower than Pillow's, and its error says enough.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            for index, encoded in track(self._encoded(chosen), "Checking images", len(chosen)):
                verify(encoded, self.name(index))


def stamp(path: Path) -> bytes:
    """A file's identity, which survives a change of working directory."""
    status = path.stat() if path.exists() else path.lstat()  # `check` names a broken link
    return ascii((path.name, status.st_size, status.st_mtime_ns)).encode()
