"""From a DataLoader, a Dataset, a list of batches or a tensor to `Samples`."""

import random
from collections.abc import Callable, Iterable, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from secateur.data.batch import Batch, BatchReader, tensors_in
from secateur.data.samples import Samples
from secateur.errors import SecateurError

# A source without random access may be endless, so only its start is read, and a sample of that is kept.
STREAM_SAMPLES = 200_000
STREAM_BYTES = 1 << 30


def as_samples(data: Any, model: nn.Module, name: str = "data") -> Samples:
    if isinstance(data, Samples):
        return data
    samples = _samples(data, BatchReader(model), name)
    if not len(samples):
        raise SecateurError(f"{name} is empty")
    return samples


def _samples(data: Any, read: BatchReader, name: str) -> Samples:
    if isinstance(data, np.ndarray):
        data = torch.from_numpy(data)
    if read.is_one_batch(data):
        return _from_batches([read(data)])
    if isinstance(data, list | tuple):
        return _from_batches([read(raw) for raw in data])
    if isinstance(data, DataLoader) and data.batch_size and not isinstance(data.dataset, IterableDataset):
        return _from_dataset(data.dataset, _drawn_by(data), data.collate_fn, read, data.batch_size)
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size=16)
    elif isinstance(data, Dataset) and isinstance(data, Sized):
        return _from_dataset(data, np.arange(len(data)), default_collate, read, None)
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise SecateurError(
            f"{name} must be a DataLoader, a Dataset, a list of batches or a tensor, "
            f"not {type(data).__name__}"
        )
    return _from_batches(_reservoir(map(read, data)))


def _drawn_by(loader: DataLoader) -> np.ndarray:
    """The indices that the loader may yield: a sampler can keep it to one split of its dataset."""
    sampler = loader.sampler
    if isinstance(sampler, torch.utils.data.DistributedSampler | torch.utils.data.RandomSampler):
        return np.arange(len(loader.dataset))  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return np.unique(np.fromiter(map(int, islice(sampler, 100 * STREAM_SAMPLES)), np.int64))


def _from_dataset(
    dataset: Any,
    indices: np.ndarray,
    collate: Callable[[Any], Any],
    read: Callable[[Any], Batch],
    largest_batch: int | None,
) -> Samples:
    def fetch(chosen: list[int]) -> Batch:
        several = getattr(dataset, "__getitems__", None)
        items = several(chosen) if several else [dataset[index] for index in chosen]
        try:
            return read(collate(items))
        except (TypeError, RuntimeError) as error:
            raise SecateurError(
                f"the dataset's items do not stack into a batch; they must be tensors of one size ({error})"
            ) from error

    return Samples(fetch, indices, largest_batch, dataset)


def _reservoir(batches: Iterable[Batch]) -> list[Batch]:
    kept: list[Batch] = []
    chance, samples, held_bytes = random.Random(0), 0, 0
    for seen, batch in enumerate(batches):
        if held_bytes < STREAM_BYTES:
            kept.append(batch)
            held_bytes += sum(x.nbytes for x in tensors_in(batch))
        elif (slot := chance.randint(0, seen)) < len(kept):
            kept[slot] = batch
        samples += batch.size
        if samples >= STREAM_SAMPLES:
            break
    return kept


def _from_batches(batches: list[Batch]) -> Samples:
    flat = [tree_flatten((batch.args, batch.kwargs, batch.target)) for batch in batches]
    layouts = {
        (spec, _layout(leaves, batch.size)) for batch, (leaves, spec) in zip(batches, flat, strict=True)
    }
    if len(layouts) != 1 or next(iter(layouts))[1] is None:
        return Samples(lambda chosen: batches[chosen[0]], np.arange(len(batches)), largest_batch=1)
    rows = [
        (leaves, row) for batch, (leaves, _) in zip(batches, flat, strict=True) for row in range(batch.size)
    ]
    first, spec = flat[0]

    def fetch(chosen: list[int]) -> Batch:
        picked = [rows[index] for index in chosen]
        stacked = [
            None if leaf is None else torch.stack([leaves[place][row] for leaves, row in picked]).detach()
            for place, leaf in enumerate(first)
        ]
        return Batch(*tree_unflatten(stacked, spec))

    return Samples(fetch, np.arange(len(rows)))


def _layout(leaves: list[Any], size: int) -> tuple[Any, ...] | None:
    """What batches must share to be regrouped, or None if this one is not a stack of samples."""
    present = [leaf for leaf in leaves if leaf is not None]
    if not all(isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (size,) for leaf in present):
        return None
    return tuple(leaf if leaf is None else leaf.shape[1:] for leaf in leaves)
