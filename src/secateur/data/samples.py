"""Samples in a fixed order, with random access."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from secateur import distributed
from secateur.data.batch import Batch
from secateur.errors import SecateurError


@dataclass(frozen=True, eq=False)
class Samples:
    read: Callable[[list[int]], Batch]
    indices: np.ndarray
    """The source's index of each sample."""
    largest_batch: int | None = None
    """Set where bigger batches may not collate. Batches that cannot be split count as one sample each."""
    dataset: Any = None
    """The source, if it is a Dataset."""

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def labelled(self) -> bool:
        return self.fetch([0]).target is not None

    def fetch(self, positions: Any) -> Batch:
        batch = self.read(self.indices[positions].tolist())
        if not all(x.isfinite().all() for x in batch.inputs):
            raise SecateurError("the data holds NaN or infinity")
        return batch

    def example(self, size: int = 2) -> Batch:
        """A small batch. It repeats a lone sample, because batch norm cannot train on one."""
        return self.fetch(np.arange(min(size, self.largest_batch or size)) % len(self))

    def __getitem__(self, positions: slice | np.ndarray) -> "Samples":
        return replace(self, indices=self.indices[positions])

    def shuffled(self, seed: int) -> "Samples":
        return self[np.random.default_rng(seed).permutation(len(self))]

    def spans(self, size: int) -> list[slice]:
        """The positions of this process's share of the batches."""
        size = min(size, self.largest_batch or size)
        return list(distributed.share([slice(start, start + size) for start in range(0, len(self), size)]))

    def batches(self, size: int) -> Iterator[Batch]:
        return map(self.fetch, self.spans(size))
