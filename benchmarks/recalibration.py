"""Batch-norm statistics measured afresh, with no gradient step. It is the repair that the peer is given."""

from secateur.graph import Placement, batch_norms, evaluating

LEAST_BATCH = 32  # each layer sees inputs normalised by their own batch, so small ones add noise


def recalibrate(model, samples):
    """Set the running statistics, in place, to the mean of those of the samples' batches."""
    samples = samples.shuffled(0)  # a batch of one class would understate the variance
    placement = Placement.of(model)
    size = min(len(samples), max(LEAST_BATCH, placement.pass_size(samples.example(1))))
    with evaluating(model):  # it restores the modes and momenta
        placement = placement.fastest(lambda place: place(samples.example()).run(model))
        for norm in batch_norms(model):
            norm.reset_running_stats()
            norm.training, norm.momentum = True, None  # None is a plain average
        for batch in samples[: len(samples) // size * size].batches(size):
            placement(batch).run(model)
