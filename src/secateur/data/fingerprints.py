"""Recognising a sample, or a copy of it, in another split."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from secateur.data.batch import Batch

Fingerprints = dict[int, list[bytes]]
"""By the source's index. A batch that cannot be split has several."""


def fingerprints_of(batch: Batch, indices: list[int], dataset: Any) -> Fingerprints:
    """A collation may give several rows for one index, such as crops."""
    prints = [_digest(map(_values, row)) for row in batch.rows()]
    each = max(1, len(prints) // len(indices))
    return {
        index: prints[n * each : (n + 1) * each] + _untransformed(*item_of(dataset, index))
        for n, index in enumerate(indices)
    }


def item_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The innermost dataset, and the index there."""
    if isinstance(dataset, Subset):
        return item_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return item_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _untransformed(dataset: Any, index: int) -> list[bytes]:
    """A transform hides copies. But torchvision keeps files in `samples`, and pixels in `data`."""
    store: Any = getattr(dataset, "samples", getattr(dataset, "data", None))
    if not isinstance(store, list | np.ndarray | torch.Tensor) or not hasattr(dataset, "transform"):
        return []
    match store[index] if len(store) == len(dataset) else None:
        case (str() | Path() as path, int()) if Path(path).is_file():
            return [_digest([Path(path).read_bytes()])]
        case np.ndarray() | torch.Tensor() as pixels if pixels.ndim > 1:
            return [_digest([_values(pixels if torch.is_tensor(pixels) else torch.tensor(pixels.copy()))])]
    return []


def _values(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy().data


def _digest(parts: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:12]
