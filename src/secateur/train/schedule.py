"""Each step's batch, learning rate and random numbers: all functions of the seed and the step."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from secateur import distributed
from secateur.data import Samples
from secateur.train.running import elements_per_sample
from secateur.train.settings import Training

_BATCH_ELEMENTS = 32 * 3 * 224 * 224
_WARM_UP = 0.1


class Schedule:
    def __init__(self, samples: Samples, settings: Training, seed: int) -> None:
        self.samples, self.seed = samples, seed % 2**64
        example, processes = samples.example(1), distributed.world_size()
        suits_count = min(128, max(32, len(samples) // 32))  # few samples gain from more, smaller steps
        wanted = settings.batch_size or min(suits_count, _BATCH_ELEMENTS // elements_per_sample(example))
        each = max(2, math.ceil(min(wanted, len(samples)) / processes))  # batch norm cannot train on one
        self.batch_size = processes * min(each, samples.largest_batch or each)
        self.images_per_step = self.batch_size * example.size
        self.steps_per_epoch = math.ceil(len(samples) / self.batch_size)
        by_epochs = math.ceil(settings.epochs * self.steps_per_epoch)
        self.steps = by_epochs if settings.steps is None else settings.steps
        self._epoch, self._order = -1, np.empty(0)

    def positions(self, step: int) -> np.ndarray:
        """This process's share of a batch. An epoch's last batch is filled up from its first."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.samples))
            self._epoch, self._order = epoch, np.resize(order, (self.steps_per_epoch, self.batch_size))
        return np.asarray(distributed.share(self._order[place]))

    def rate(self, step: int) -> float:
        """The share of the peak learning rate."""
        warm_up = math.ceil(_WARM_UP * self.steps)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / (self.steps - warm_up))) / 2

    def reseed(self, step: int, device: torch.device) -> None:
        """Seed the global generators, which dropout and a user's own transforms draw on."""
        seed = int(np.random.SeedSequence([self.seed, step, distributed.rank(), 1]).generate_state(1)[0])
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def generators_restored(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
