"""An image set as a model sees it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from secateur.data.images.annotations import AnnotatedImages, Annotations
from secateur.data.images.imageset import ImageSet, Indices, Names
from secateur.data.images.labels import match_labels
from secateur.data.images.preprocessing import Preprocessing
from secateur.progress import track

CACHE_BYTES = 256 << 20

Item = torch.Tensor | tuple[torch.Tensor, Any]


class ImageDataset(Dataset[Item]):
    """Gives `(input, target)`, or the input alone if there are no labels.

    Labels index the model's `class_names`. `outputs` is its number of classes, for when it has no names.
    Keeping decoded images (`cached`) pays only if they are read more than once.
    """

    def __init__(
        self,
        images: ImageSet,
        preprocessing: Preprocessing,
        class_names: Names = None,
        outputs: int | None = None,
        *,
        labelled: bool = True,
        cached: bool = True,
    ) -> None:
        self.images = images
        self.preprocessing = preprocessing
        self.labels: torch.Tensor | None = None
        if labelled and images.labels is not None:
            self.labels = torch.tensor(match_labels(images, class_names, outputs))
        self.annotations: Annotations | None = None
        if labelled and isinstance(images, AnnotatedImages):
            self.annotations = images.annotations.for_model(class_names, outputs)
        self._sizes: dict[int, tuple[int, int]] = {}
        # One block, filled in order of use. An array for each image would fragment the heap.
        shape = (preprocessing.channels, *preprocessing.size)
        room = CACHE_BYTES // math.prod(shape) if cached else 0
        self._cache = np.empty((min(len(images), room), *shape), np.uint8)
        self._slots: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Item]:
        """A DataLoader fetches a whole batch through this."""
        inputs = self.preprocessing.normalise(self.pixels(indices)).unbind()
        if self.annotations is not None:
            targets = (
                self.annotations.target(x, self._sizes[x], self.preprocessing) for x in map(int, indices)
            )
            return list(zip(inputs, targets, strict=True))
        if self.labels is None:
            return list(inputs)
        return list(zip(inputs, self.labels[list(indices)].tolist(), strict=True))

    def pixels(self, indices: Indices) -> torch.Tensor:
        """These images, resized and cropped, as uint8 NCHW."""
        wanted = np.asarray(indices, dtype=np.int64)
        batch = np.empty((len(wanted), *self._cache.shape[1:]), np.uint8)
        places = defaultdict(list)
        for place, index in enumerate(wanted.tolist()):
            if index in self._slots:
                batch[place] = self._cache[self._slots[index]]
            else:
                places[index].append(place)
        for index, image in self.images.stream(list(places)):
            batch[places[index]] = pixels = self.preprocessing.pixels(image).numpy()
            if self.annotations is not None:
                self._sizes[index] = image.height, image.width
            # The first images stay. Evicting would gain nothing, because every pass reads them all.
            if (slot := len(self._slots)) < len(self._cache):
                self._cache[slot], self._slots[index] = pixels, slot
        return torch.from_numpy(batch)


def mean_and_std(
    images: ImageSet, preprocessing: Preprocessing
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Per channel, of the resized and cropped images on a scale of 0 to 1."""
    counts = np.zeros((preprocessing.channels, 256))
    for _, image in track(images.stream(range(len(images))), "Measuring pixels", len(images)):
        for histogram, channel in zip(counts, preprocessing.pixels(image).numpy(), strict=True):
            histogram += np.bincount(channel.ravel(), minlength=256)
    shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    std[std == 0] = 1  # a constant channel needs no scaling
    return tuple(mean.tolist()), tuple(std.tolist())
