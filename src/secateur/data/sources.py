"""From a loader, a dataset, a list, a stream or a tensor to `Samples`."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_convert

from secateur.data import memory
from secateur.data.batch import Batch
from secateur.data.images import ImageDataset
from secateur.data.loaders import from_loader, own_generators_restored, steered
from secateur.data.reader import BatchReader
from secateur.data.samples import Samples
from secateur.errors import SecateurError
from secateur.randomness import generators_restored


def as_samples(data: Any, model: nn.Module, name: str = "data") -> Samples:
    if isinstance(data, Samples):
        return data
    samples = _samples(data, BatchReader(model), name)
    if not len(samples):
        raise SecateurError(f"{name} is empty")
    return samples


@generators_restored()
def example_of(data: Any, model: nn.Module) -> Batch:
    """A small batch, without reading a stream to its end."""
    with own_generators_restored(data):
        start = islice(data, 2) if isinstance(data, DataLoader | Iterator) else data
        return as_samples(start, model, "example").example()


def _samples(data: Any, read: BatchReader, name: str) -> Samples:
    if isinstance(data, np.ndarray | tuple | dict) or (isinstance(data, list) and len(data) == 2):
        data = tree_map_only(np.ndarray, default_convert, data)
    if read.is_one_batch(data):
        return memory.from_batches([read(data)])
    if isinstance(data, DataLoader) and (samples := from_loader(data, read)):
        return samples
    if _is_dataset(data, read):
        loader = DataLoader(data, collate_fn=read.collate)
        dataset = None if isinstance(data, list | tuple) else data
        repeatable = dataset is None or type(dataset) in (ImageDataset, TensorDataset)
        return Samples(steered(loader, read), np.arange(len(data)), None, dataset, repeatable)
    if isinstance(data, list | tuple):
        return memory.from_batches([read(raw) for raw in data])
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise SecateurError(
            f"{name} must be a DataLoader, a Dataset, a list of samples or batches, or a tensor, "
            f"not {type(data).__name__}"
        )
    with own_generators_restored(data):
        return memory.from_stream(map(read, _batches(data, read)))


def _batches(stream: Iterable[Any], read: BatchReader) -> Iterable[Any]:
    if isinstance(stream, DataLoader) and stream.batch_sampler is not None:
        return stream
    items = iter(stream)
    head = list(islice(items, 1))
    if isinstance(stream, IterableDataset) or any(map(read.is_one_sample, head)):
        return (read.collate([item]) for item in chain(head, items))
    return chain(head, items)


def _is_dataset(data: Any, read: BatchReader) -> bool:
    """It gives single samples by index."""
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")) or isinstance(
        data, IterableDataset | str
    ):
        return False
    if isinstance(data, Dataset) or hasattr(data, "__getitems__") or not isinstance(data, Iterable):
        return True
    return len(data) > 0 and read.is_one_sample(data[0])
