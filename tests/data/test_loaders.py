"""What a DataLoader yields is the data."""

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from secateur import Training
from secateur.data import as_samples, example_of, memory
from secateur.train.schedule import Schedule

X = torch.arange(200.0)[:, None]
NUMBERS = TensorDataset(X)


class Negating(DataLoader):
    def __iter__(self):
        return ([-x] for (x,) in super().__iter__())


class Filtering(DataLoader):
    def __iter__(self):
        return ([x[x[:, 0] % 2 == 0]] for (x,) in super().__iter__())


class InWorker(Dataset):
    sign = None

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.sign * X[index]


def open_in_worker(_):
    torch.utils.data.get_worker_info().dataset.sign = -1


def values(samples):
    return sorted(torch.cat([batch.args[0].flatten() for batch in samples.shuffled(0).batches(64)]).tolist())


@pytest.mark.parametrize(
    "loader",
    [
        Negating(NUMBERS, 16, shuffle=True),
        Filtering(NUMBERS, 16),
        DataLoader(NUMBERS, 16, sampler=RandomSampler(range(60))),
        DataLoader(NUMBERS, 16, sampler=[3, 3, 3, 7]),
        DataLoader(NUMBERS, 16, collate_fn=lambda items: 2 * torch.stack([x for (x,) in items])),
        DataLoader(InWorker(), 16, num_workers=1, worker_init_fn=open_in_worker),
        DataLoader(list(X.split(16)), batch_size=None),
        DataLoader(NUMBERS, 16, drop_last=True),
        DataLoader(NUMBERS, 16, sampler=DistributedSampler(NUMBERS, 2, 0)),
        DataLoader(NUMBERS, 16, collate_fn=lambda items: torch.stack([x for (x,) in items if x % 2])),
        DataLoader({f"key {n}": x for n, x in enumerate(X)}, 16, sampler=["key 7", "key 2"]),
        DataLoader([x.repeat(1 + n // 100) for n, x in enumerate(X)], 50),
    ],
)
def test_the_samples_are_those_that_it_yields(loader):
    yielded = [x if torch.is_tensor(x) else x[0] for x in loader]
    assert values(as_samples(loader, nn.Identity())) == sorted(
        torch.cat([x.flatten() for x in yielded]).tolist()
    )


def test_a_subclass_too_large_for_memory_is_still_read_whole(monkeypatch):
    monkeypatch.setattr(memory, "STREAM_BYTES", 200)
    assert values(as_samples(Negating(NUMBERS, 16), nn.Identity())) == list(range(-199, 1))
    assert {value % 2 for value in values(as_samples(Filtering(NUMBERS, 16), nn.Identity()))} == {0}


def test_a_weighted_sampler_draws_afresh_in_each_epoch_but_never_what_is_held_out():
    sampler = WeightedRandomSampler([1.0] * 100 + [0.0] * 100, 20)
    samples = as_samples(DataLoader(NUMBERS, 4, sampler=sampler), nn.Identity())
    held_out = samples.indices[-1]
    schedule = Schedule(samples[samples.indices != held_out], Training(epochs=30), seed=0)
    trained_on = {index for batch in schedule.indices(0) for index in batch}
    assert len(trained_on) > 90
    assert max(trained_on) < 100
    assert held_out not in trained_on


def test_no_generator_moves():
    own = torch.Generator().manual_seed(3)

    def states():
        return [own.get_state().tolist(), torch.get_rng_state().tolist()]

    before = states()
    values(as_samples(DataLoader(NUMBERS, 16, shuffle=True, generator=own), nn.Identity()))
    example_of(DataLoader(NUMBERS, 16, shuffle=True, generator=own), nn.Identity())
    assert states() == before
