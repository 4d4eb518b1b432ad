"""Targets that lie over an image, and so follow its resizing: boxes, masks and other images."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image

from secateur.data.images.decoding import decode, decode_mask, verify
from secateur.data.images.folders import FileImages
from secateur.data.images.imageset import Indices, Names, stamp
from secateur.data.images.labels import match_classes
from secateur.data.images.preprocessing import Preprocessing
from secateur.errors import SecateurError

UNLABELLED = 255
_BACKGROUND = "__background__"
_HIGHEST_NUMBER = 200_000
_PROBED_MASKS = 64
_ASPECT_TOLERANCE = 0.03


class Annotations(ABC):
    task: ClassVar[str]

    @abstractmethod
    def target(self, index: int, size: tuple[int, int], preprocessing: Preprocessing) -> Any:
        """For the image of this height and width, in the pixels of the model's input."""

    @abstractmethod
    def identity(self) -> Iterable[bytes]: ...

    def check(self, index: int) -> None:  # noqa: B027
        """Name a damaged file now."""

    def for_model(self, class_names: Names, outputs: int | None) -> Annotations:
        return self


class AnnotatedImages(FileImages):
    def __init__(self, source: str, paths: Iterable[Path], annotations: Annotations) -> None:
        super().__init__(source, paths)
        self.annotations = annotations

    def check(self, indices: Indices | None = None) -> None:
        super().check(indices)
        for index in self._distinct(range(len(self)) if indices is None else indices):
            self.annotations.check(index)

    def _identity(self) -> Iterable[bytes]:
        return [*super()._identity(), *self.annotations.identity()]


@dataclass(frozen=True, eq=False)
class BoxAnnotations(Annotations):
    task: ClassVar = "detection"

    source: str
    rows: list[np.ndarray]
    """For each image and box: its class, whether it is a crowd, and its corners as shares of the sides."""
    class_names: list[str] | None
    numbers: list[int] | None = None
    """The file's own for each class, if it has any."""

    def after_background(self) -> list[str]:
        """The names of a model that keeps class 0 for the background, as torchvision's do."""
        count = 1 + int(max(rows[:, 0].max(initial=0) for rows in self.rows))
        names = self.class_names or list(map(str, range(count)))
        numbers = self.numbers or list(range(len(names)))
        own = {number + (min(numbers) == 0): name for number, name in zip(numbers, names, strict=True)}
        return [
            _BACKGROUND,
            *(own.get(number, "N/A") for number in range(1, min(max(own), _HIGHEST_NUMBER) + 1)),
        ]

    def target(self, index: int, size: tuple[int, int], preprocessing: Preprocessing) -> dict[str, Any]:
        rows, frame = torch.tensor(self.rows[index]).float(), preprocessing.frame(*size)
        corners = rows[:, 2:] * torch.tensor([frame.width, frame.height] * 2) - torch.tensor(
            [frame.left, frame.top] * 2
        )
        corners = corners.clamp(min=0).minimum(torch.tensor(preprocessing.size[::-1] * 2))
        seen = (corners[:, 2:] > corners[:, :2]).all(1)
        return {"boxes": corners[seen], "labels": rows[seen, 0].long(), "iscrowd": rows[seen, 1].long()}

    def identity(self) -> Iterable[bytes]:
        return [repr(self.class_names).encode(), *(rows.tobytes() + b"/" for rows in self.rows)]

    def for_model(self, class_names: Names, outputs: int | None) -> BoxAnnotations:
        labels = np.concatenate([rows[:, 0] for rows in self.rows]).astype(np.int64)
        if self.class_names is None and class_names and class_names[0] == _BACKGROUND:
            labels += 1
        labels = match_classes(
            self.source, labels, self.class_names, class_names, outputs, lambda _: self.source
        )
        parts = np.split(labels, np.cumsum([len(rows) for rows in self.rows[:-1]], dtype=int))
        return replace(
            self, rows=[np.column_stack([own, x[:, 1:]]) for own, x in zip(parts, self.rows, strict=True)]
        )


@dataclass(frozen=True, eq=False)
class _Files(Annotations):
    paths: list[Path]

    def identity(self) -> Iterable[bytes]:
        return map(stamp, self.paths)

    def check(self, index: int) -> None:
        verify(self.paths[index], str(self.paths[index]))


@dataclass(frozen=True, eq=False)
class Masks(_Files):
    task: ClassVar = "segmentation"

    classes: int | None = None

    def for_model(self, class_names: Names, outputs: int | None) -> Masks:
        return replace(self, classes=outputs)

    def target(self, index: int, size: tuple[int, int], preprocessing: Preprocessing) -> torch.Tensor:
        values, frame = decode_mask(self.paths[index]), preprocessing.frame(*size)
        if abs(values.shape[0] * size[1] / (values.shape[1] * size[0]) - 1) > _ASPECT_TOLERANCE:
            raise SecateurError(f"{self.paths[index]}: has another shape than its image")
        mask = Image.fromarray((values >= 128).astype(np.int32) if self._are_black_and_white else values)
        fitted = Image.new("I", preprocessing.size[::-1], UNLABELLED)
        fitted.paste(
            mask.resize((frame.width, frame.height), Image.Resampling.NEAREST), (-frame.left, -frame.top)
        )
        return torch.from_numpy(np.array(fitted)).long()

    @cached_property
    def _are_black_and_white(self) -> bool:
        """With two classes, 255 is the foreground unless 1 is. A JPEG has every grey between."""
        if self.classes != 2:
            return False
        some = self.paths[:: -(-len(self.paths) // _PROBED_MASKS)]
        values = set(np.concatenate([np.unique(decode_mask(path)) for path in some]).tolist())
        return UNLABELLED in values and (1 not in values or UNLABELLED - 1 in values)


@dataclass(frozen=True, eq=False)
class Pairs(_Files):
    task: ClassVar = "restoration"

    def target(self, index: int, size: tuple[int, int], preprocessing: Preprocessing) -> torch.Tensor:
        image, frame = decode(path := self.paths[index], str(path)), preprocessing.frame(*size)
        scale = image.height // size[0]
        if (
            not scale
            or image.width // size[1] != scale
            or max(image.height % size[0], image.width % size[1]) >= scale
        ):
            raise SecateurError(f"{path}: its size is not a whole multiple of its input's")
        if min(frame.top, frame.left) < 0:
            raise SecateurError(f"{path}: its input is only {size[0]}×{size[1]}; give a --size that fits")
        height, width = (scale * side for side in preprocessing.size)
        left, top = scale * frame.left, scale * frame.top
        larger = replace(preprocessing, size=(height, width))
        return larger.normalise(larger.pixels(image.crop((left, top, left + width, top + height))))
