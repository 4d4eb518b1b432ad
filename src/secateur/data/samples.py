"""Samples in a fixed order, with random access."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from secateur import distributed
from secateur.data.batch import Batch
from secateur.errors import SecateurError

Read = Callable[[Iterable[list[int]]], Iterator[Batch]]
"""From batches of the source's indices to the batches themselves. It may read ahead."""


@dataclass(frozen=True, eq=False)
class Samples:
    read: Read
    indices: np.ndarray
    """The source's index of each sample. A sampler may repeat some."""
    largest_batch: int | None = None
    """Set where bigger batches may not collate. Batches that cannot be split count as one sample each."""
    dataset: Any = None
    """What the indices refer to, if the samples came from a dataset."""
    repeatable: bool = True
    """False if the user's own code makes the tensors, so that two reads may differ."""
    redraw: Callable[[int, np.ndarray], np.ndarray] | None = None
    """Where a sampler draws other samples in each epoch: from a seed and `indices`, that epoch's indices."""
    _examples: dict[Any, Batch] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, positions: slice | np.ndarray) -> Samples:
        return replace(self, indices=self.indices[positions])

    def shuffled(self, seed: int) -> Samples:
        return self[np.random.default_rng(seed).permutation(len(self))]

    @cached_property
    def labelled(self) -> bool:
        return self.example().target is not None

    def unlabelled(self) -> Samples:
        return self.mapped(lambda batch: replace(batch, target=None))

    def mapped(self, change: Callable[[Batch], Batch]) -> Samples:
        return replace(self, read=lambda batches: map(change, self.read(batches)))

    def stream(self, batches: Iterable[list[int]]) -> Iterator[Batch]:
        for batch in self.read(batches):
            if not all(x.sum().isfinite() or x.isfinite().all() for x in batch.inputs):  # a sum is quicker
                raise SecateurError("the data holds NaN or infinity")
            yield batch

    def fetch(self, positions: Any) -> Batch:
        (batch,) = self.stream([self.indices[positions].tolist()])
        return batch

    def example(self, size: int = 2) -> Batch:
        """A small batch. It repeats a lone sample, because batch norm cannot train on one."""
        positions = np.arange(min(size, self.largest_batch or size)) % len(self)
        if size > 2:
            return self.fetch(positions)
        # Kept, because each read may start a loader's workers.
        if (key := (self.read, *self.indices[positions])) not in self._examples:
            self._examples[key] = self.fetch(positions)
        return self._examples[key].copy()

    def chunks(self, size: int) -> list[list[int]]:
        """Batches of indices, for a pass that each process makes whole."""
        size = min(size, self.largest_batch or size)
        return [self.indices[start : start + size].tolist() for start in range(0, len(self), size)]

    def spans(self, size: int) -> list[slice]:
        """The positions of this process's share of the batches."""
        size = min(size, self.largest_batch or size)
        return list(distributed.share([slice(start, start + size) for start in range(0, len(self), size)]))

    def batches(self, size: int) -> Iterator[Batch]:
        """One for each of `spans`."""
        return self.stream([self.indices[span].tolist() for span in self.spans(size)])
