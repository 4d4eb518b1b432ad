"""Samples from batches that are held in memory."""

import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import Subset

from secateur.data.batch import Batch, tensors_in
from secateur.data.samples import Samples

# A source without random access may be endless, so only its start is read, and a sample of that is kept.
STREAM_SAMPLES = 200_000
STREAM_BYTES = 1 << 30
FROZEN_BYTES = 4 << 30


def bytes_in(batch: Batch) -> int:
    return sum(x.nbytes for x in tensors_in(batch))


def from_stream(batches: Iterable[Batch]) -> Samples:
    """Reservoir sampling. Batches are copied, because a generator may refill one buffer."""
    kept: list[Batch] = []
    chance, samples, held_bytes = random.Random(0), 0, 0
    for seen, batch in enumerate(batches):
        if held_bytes < STREAM_BYTES:
            kept.append(batch.copy())
            held_bytes += bytes_in(batch)
        elif (slot := chance.randint(0, seen)) < len(kept):
            kept[slot] = batch.copy()
        samples += batch.size
        if samples >= STREAM_SAMPLES:
            break
    return from_batches(kept)


def frozen(samples: Samples) -> Samples:
    """One of each of the first samples that fit in memory, as tensors that are the same at every read."""
    if samples.repeatable:
        return samples
    fitting = max(1, FROZEN_BYTES // bytes_in(samples.example(1)))
    first = replace(samples, indices=np.fromiter(dict.fromkeys(samples.indices), np.int64))[:fitting]
    held = from_batches([batch.copy() for batch in first.stream(first.chunks(64))])
    return (
        replace(held, dataset=Subset(first.dataset, first.indices.tolist()))
        if len(held) == len(first)
        else held
    )


def from_batches(batches: list[Batch]) -> Samples:
    flat = [tree_flatten((batch.args, batch.kwargs, batch.target)) for batch in batches]
    layouts = {
        (spec, _layout(leaves, batch.size)) for batch, (leaves, spec) in zip(batches, flat, strict=True)
    }
    if len(layouts) != 1 or next(iter(layouts))[1] is None or batches[0].listed:
        return Samples(lambda wanted: (batches[x[0]].copy() for x in wanted), np.arange(len(batches)), 1)
    rows = [
        (leaves, row) for batch, (leaves, _) in zip(batches, flat, strict=True) for row in range(batch.size)
    ]
    first, spec = flat[0]

    def stack(chosen: list[int]) -> Batch:
        picked = [rows[index] for index in chosen]
        stacked = [
            None if leaf is None else torch.stack([leaves[place][row] for leaves, row in picked]).detach()
            for place, leaf in enumerate(first)
        ]
        return Batch(*tree_unflatten(stacked, spec))

    return Samples(lambda wanted: map(stack, wanted), np.arange(len(rows)))


def _layout(leaves: list[Any], size: int) -> tuple[Any, ...] | None:
    """What batches must share to be regrouped, or None if this one is not a stack of samples."""
    present = [leaf for leaf in leaves if leaf is not None]
    if not all(isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (size,) for leaf in present):
        return None
    return tuple(leaf if leaf is None else leaf.shape[1:] for leaf in leaves)
