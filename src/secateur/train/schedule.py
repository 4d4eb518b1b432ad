"""Each step's batch, learning rate and random numbers: all functions of the seed and the step."""

import math
from collections.abc import Iterator

import numpy as np

from secateur import distributed
from secateur.data import Batch, Samples
from secateur.graph.running import elements_per_sample
from secateur.randomness import reseed
from secateur.train.settings import Training

_BATCH_ELEMENTS = 32 * 3 * 224 * 224
_WARM_UP = 0.1


class Schedule:
    def __init__(self, samples: Samples, settings: Training, seed: int) -> None:
        self.samples, self.settings, self.seed = samples, settings, seed % 2**64
        example, processes = samples.example(1), distributed.world_size()
        suits_count = min(128, max(32, len(samples) // 32))  # few samples gain from more, smaller steps
        wanted = settings.batch_size or min(suits_count, _BATCH_ELEMENTS // elements_per_sample(example))
        each = max(2, math.ceil(min(wanted, len(samples)) / processes))  # batch norm cannot train on one
        self.batch_size = processes * min(each, samples.largest_batch or each)
        self.images_per_step = self.batch_size * example.size
        self.steps_per_epoch = math.ceil(len(samples) / self.batch_size)
        by_epochs = math.ceil(settings.epochs * self.steps_per_epoch)
        self.steps = by_epochs if settings.steps is None else settings.steps

    def batches(self, start: int) -> Iterator[Batch]:
        """This process's share of each batch, from that step on."""
        return self.samples.stream(self.indices(start))

    def indices(self, start: int) -> Iterator[list[int]]:
        """An epoch's last batch is filled up from its first."""
        samples, per_epoch = self.samples, self.steps_per_epoch
        for epoch in range(start // per_epoch, math.ceil(self.steps / per_epoch)):
            chance, drawn = np.random.default_rng([self.seed, epoch]), samples.indices
            if samples.redraw:
                fresh = samples.redraw(int(chance.integers(2**32)), drawn)
                drawn = fresh if len(fresh) else drawn
            order = np.resize(chance.permutation(drawn), (per_epoch, self.batch_size))
            for batch in order[max(0, start - epoch * per_epoch) : self.steps - epoch * per_epoch]:
                yield np.asarray(distributed.share(batch)).tolist()

    def rate(self, step: int) -> float:
        """The share of the peak learning rate."""
        warm_up = math.ceil(_WARM_UP * self.steps)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / (self.steps - warm_up))) / 2

    def reseed(self, step: int) -> None:
        reseed(int(np.random.SeedSequence([self.seed, step, distributed.rank(), 1]).generate_state(1)[0]))
