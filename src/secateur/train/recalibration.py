"""Batch-norm statistics measured afresh, with no gradient step."""

import torch
from torch import nn

from secateur import distributed
from secateur.data import Samples
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.train.running import Placement, batch_norms, evaluating

_LEAST_BATCH = 32  # each layer sees inputs normalised by their own batch, so small ones add noise


def recalibrate(model: nn.Module, samples: Samples, *, batch_size: int | None = None) -> None:
    """Set the running statistics, in place, to the mean of those of the samples' batches."""
    norms = [norm for norm in batch_norms(model) if norm.track_running_stats]
    if not norms:
        return
    samples = samples.shuffled(0)  # a batch of one class would understate the variance
    placement, momenta = Placement.of(model), [norm.momentum for norm in norms]
    size = batch_size or max(_LEAST_BATCH, placement.pass_size(samples.example(1)))
    size = min(size, len(samples), samples.largest_batch or size)
    whole_batches = samples[: len(samples) // size * size]
    before = [_statistics(norm) for norm in norms]
    with evaluating(model), without_tf32():
        placement = placement.fastest(lambda place: place(samples.example()).run(model))
        for norm in norms:
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None  # None is a plain average
        try:
            for span in track(whole_batches.spans(size), "Recalibrating"):
                placement(whole_batches.fetch(span)).run(model)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
    for norm, old in zip(norms, before, strict=True):
        _pool(norm, old)


def _statistics(norm: nn.Module) -> torch.Tensor:
    return torch.stack([norm.get_buffer("running_mean"), norm.get_buffer("running_var")])


def _pool(norm: nn.Module, old: torch.Tensor) -> None:
    """Average over the processes. A layer that never ran, as in an auxiliary head, keeps what it had."""
    batches = norm.get_buffer("num_batches_tracked")
    summed = distributed.total(_statistics(norm) * batches)
    mean, variance = summed / batches if distributed.total(batches) else old
    norm.get_buffer("running_mean").copy_(mean)
    norm.get_buffer("running_var").copy_(variance)
