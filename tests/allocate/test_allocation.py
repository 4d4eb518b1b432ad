"""The allocator against brute force."""

from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from secateur.allocate import ParetoFront, Target, by_priority, cost, uniformly
from secateur.calibration import EngineConfig
from secateur.data import Batch
from secateur.errors import BudgetError
from secateur.graph import trace
from secateur.transforms import find_blocks


def front_of(target, damage):
    return ParetoFront(target, damage, EngineConfig())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def linears(*sizes):
    return [nn.Linear(a, b) for a, b in pairwise(sizes)]


def target_of(layers, round_to=1):
    model, example = nn.Sequential(*layers), Batch((torch.randn(2, 5),))
    graph = trace(model, example)
    return Target(graph, cost.macs(graph), 0, round_to, find_blocks(model, graph, example))


@cache
def chain(*widths, round_to=1):
    return target_of(linears(5, *widths, 2), round_to)


def chain_macs(plans):
    return 5 * plans[:, 0] + (plans[:, :-1] * plans[:, 1:]).sum(1) + 2 * plans[:, -1]


def curves(target, seed):
    """Smooth ones, ones with a cliff, and ones that dip, over several orders of magnitude."""
    chance, found = np.random.default_rng(seed), []
    for size in target.cost.sizes:
        rises = [
            np.sort(chance.random(size) ** 3),
            np.where(np.arange(size) < chance.integers(size), 1e-4, 1) * chance.random(size),
            chance.normal(0.5, 1, size),
        ][chance.integers(3)]
        found.append(np.append(0, np.abs(rises.cumsum())) * 10 ** chance.uniform(-2, 0))
    return found


def harm(damage, plans):
    return sum(curve[-1 - np.asarray(plans)[..., group]] for group, curve in enumerate(damage))


@settings(max_examples=25)
@given(st.sampled_from([((8, 8, 8), 1), ((9, 4, 6, 7), 1), ((32, 32, 32, 16), 4)]), st.integers(0, 999))
def test_the_plan_has_the_least_damage_under_the_ceiling(shape, seed):
    target = chain(*shape[0], round_to=shape[1])
    damage, plans = curves(target, seed), np.array(list(product(*target.options)))
    front, macs = front_of(target, damage), chain_macs(plans)
    for limit in np.linspace(macs.min(), macs.max(), 9):
        _, widths = front.under(limit)
        assert chain_macs(widths[None]) <= limit
        assert harm(damage, widths) == pytest.approx(harm(damage, plans[macs <= limit]).min(), abs=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_the_search_is_all_but_exact_where_it_cannot_keep_every_plan(seed):
    target = chain(*[14] * 5)
    damage, plans = curves(target, seed), np.stack(np.meshgrid(*target.options), -1).reshape(-1, 5)
    front, macs, harms = front_of(target, damage), chain_macs(plans), harm(damage, plans)
    for limit in np.linspace(macs.min(), macs.max(), 15):
        assert harm(damage, front.under(limit)[1]) <= 1.02 * harms[macs <= limit].min() + 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_blocks_and_widths_are_chosen_together(seed):
    blocks = [Residual(*linears(6, 7, 6)), Residual(*linears(6, 5, 4, 6))]
    target = target_of([nn.Linear(5, 6), *blocks, nn.Linear(6, 2)])
    stream, first, second, third = target.options
    damage, plans = curves(target, seed), np.array(list(product(stream, [*first, 0], second, [*third, 0])))
    s, a, b, c = plans.T
    front, macs = front_of(target, damage), 7 * s + 2 * s * a + (s * b + b * c + c * s) * (c > 0)
    assert target.least == macs.min()
    for limit in np.linspace(macs.min(), macs.max(), 15):
        _, widths = front.under(limit)
        assert macs[(plans == widths).all(1)] <= limit
        assert harm(damage, widths) == pytest.approx(harm(damage, plans[macs <= limit]).min(), abs=1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_a_looser_budget_never_gives_a_worse_plan(seed):
    target = chain(*[48] * 10)
    damage = curves(target, seed)
    front, limits = front_of(target, damage), np.linspace(target.least, target.cost.whole, 40)
    harms = [harm(damage, front.under(limit)[1]) for limit in limits]
    assert np.diff(harms).max() <= 1e-6
    assert harms[-1] == 0


def test_budget_is_left_unused_rather_than_harm_done():
    target = chain(32, 32, round_to=16)
    damage = [1e-4 * np.arange(33), np.arange(33.0)]
    # Halving the harmful group would land right on the limit, and halving the other lands well below it.
    assert front_of(target, damage).under(target.cost(np.array([32, 16])))[1].tolist() == [16, 32]


def test_where_nothing_matters_the_cut_is_even():
    target = chain(64, 64, 64)
    channels = replace(target, cost=cost.channels(target.graph))
    assert front_of(channels, [np.zeros(65)] * 3).under(96)[1].tolist() == [32, 32, 32]


@settings(max_examples=25)
@given(st.integers(0, 999), st.floats(0, 1))
def test_priorities_spare_the_most_valued_channels_that_the_ceiling_allows(seed, share):
    target = chain(6, 5, 7)
    target = replace(target, limit=target.least + share * (target.cost.whole - target.least))
    priority = [np.sort(np.random.default_rng([seed, n]).random(n)) for n in (6, 5, 7)]

    def lost(widths):
        return sorted(
            (x for own, width in zip(priority, widths, strict=True) for x in own[:-width]), reverse=True
        )

    plans = np.array(list(product(*target.options)))
    assert lost(by_priority(target, priority)) == min(map(lost, plans[chain_macs(plans) <= target.limit]))


def test_an_unreachable_budget_names_the_smallest_model():
    target = replace(chain(8, 8, 8), limit=10)
    for allocate in (uniformly, lambda target: front_of(target, curves(target, 0)).under(10)):
        with pytest.raises(BudgetError, match="the smallest model has 22 "):  # 5×2 + 2×2 + 2×2 + 2×2
            allocate(target)


def test_only_a_deep_cut_takes_odd_widths_by_default_and_a_lighter_one_is_never_worse():
    target = replace(chain(12, 20, 32, round_to=16), graded=True)
    whole, damage = target.cost.whole, curves(target, 0)
    front = front_of(target, damage)
    plans = [front.under(limit)[1] for limit in np.linspace(target.least, whole, 60)]
    assert np.diff(harm(damage, plans)).max() <= 1e-6
    odd = [target.cost(plan) for plan in plans if (plan % 4).any()]
    assert 0 < max(odd) <= whole / 2
    assert replace(target, limit=0.6 * whole).options[1].tolist() == [20, 16, 8, 4]
