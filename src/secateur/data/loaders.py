"""Random access to what a DataLoader yields: the loader itself reads the batches that are asked for."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, tee
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from secateur import distributed
from secateur.data import memory
from secateur.data.batch import Batch
from secateur.data.reader import BatchReader
from secateur.data.samples import Read, Samples
from secateur.errors import SecateurError
from secateur.randomness import generators_restored, reseed

_MOST_DRAWN = 20_000_000
_PROBED = 64  # to show that samples can be regrouped, and that none is dropped


def from_loader(loader: DataLoader, reader: BatchReader) -> Samples | None:
    """None if it must be played through as a stream."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return None
    with suppress(Exception):  # a fault of the loader's own shows again when it is played through
        samples = _sampled(loader, reader)
        is_plain = type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler
        # Other kinds may do anything to a batch, so they are played through if they fit in memory.
        if is_plain or len(samples) * memory.bytes_in(samples.example(1)) > memory.STREAM_BYTES:
            probe = samples.shuffled(0)[:_PROBED]
            if sum(batch.size for batch in probe.stream(probe.chunks(_PROBED))) >= len(probe):
                return samples
    return None


def steered(loader: DataLoader, reader: BatchReader) -> Read:
    def read(batches: Iterable[list[int]]) -> Iterator[Batch]:
        twin, (sampled, asked) = copy.copy(loader), tee(batches)
        # A loader refuses a new sampler by assignment.
        vars(twin).update(
            batch_sampler=sampled,
            num_workers=min(loader.num_workers, length_hint(batches, loader.num_workers)),
            generator=torch.Generator().manual_seed(torch.initial_seed()),
            persistent_workers=False,
            in_order=True,
        )
        for raw, indices in zip(twin, asked, strict=True):
            batch = reader(raw)
            if type(loader) is not DataLoader and batch.size != len(indices):
                raise SecateurError(f"{type(loader).__name__} drops or adds samples; pass a plain DataLoader")
            yield batch

    return read


def _sampled(loader: DataLoader, reader: BatchReader) -> Samples:
    first = _draw(loader, 0)

    def redraw(seed: int, kept: np.ndarray) -> np.ndarray:
        drawn = _draw(loader, seed)
        return drawn[~np.isin(drawn, np.setdiff1d(first, kept))]

    varies = not np.array_equal(first, _draw(loader, 1))
    size = getattr(loader.batch_sampler, "batch_size", None) or len(next(iter(loader.batch_sampler)))  # type: ignore[arg-type]
    return Samples(steered(loader, reader), first, size, loader.dataset, False, redraw if varies else None)


def _draw(loader: DataLoader, seed: int) -> np.ndarray:
    """The indices of one epoch, sorted."""
    batches: Any = loader.batch_sampler
    # What `drop_last` leaves out of a shuffled epoch comes in another.
    is_shuffled = type(batches) is BatchSampler and not isinstance(batches.sampler, SequentialSampler)
    sampler = batches.sampler if is_shuffled else chain.from_iterable(batches)
    if isinstance(sampler, DistributedSampler) and distributed.world_size() > 1:  # we share the work out
        return np.arange(len(sampler.dataset))  # type: ignore[arg-type]
    with generators_restored(), own_generators_restored(loader) as generators:
        reseed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        return np.sort(np.fromiter(map(int, islice(sampler, _MOST_DRAWN)), np.int64))


@contextmanager
def own_generators_restored(loader: Any) -> Iterator[list[torch.Generator]]:
    batches = getattr(loader, "batch_sampler", None)
    holders = loader, batches, *(getattr(holder, "sampler", None) for holder in (loader, batches))
    found = (getattr(holder, "generator", None) for holder in holders)
    states = {x: x.get_state() for x in found if isinstance(x, torch.Generator)}
    try:
        yield list(states)
    finally:
        for generator, state in states.items():
            generator.set_state(state)
