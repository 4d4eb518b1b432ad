import networks
import numpy as np
import oracles
import pytest
import torch
from hypothesis import given, settings
from networks import CASES

import secateur
from secateur.allocate import cost
from secateur.data import Batch
from secateur.graph import plain_copy, trace, verify

TORCH = secateur.Runtime("torch")


def counted_macs(model, batch):
    with oracles.flop_counter() as counter:
        batch.run(model)
    return counter.get_total_flops() / 2 / batch.size


def assert_right(model, graph, batch):
    assert oracles.replay_error(model, batch) < 1e-4
    assert oracles.zeroing_error(model, graph, batch) < 1e-4
    assert oracles.shuffling_error(model, graph, batch) < 1e-4

    plan = oracles.random_plan(graph.groups, seed=7)
    cut, widths = graph.sliced(model, plan), np.array([len(kept) for kept in plan.values()], int)
    verify(graph, plan, cut, batch)
    assert cost.macs(graph)(widths) == pytest.approx(counted_macs(cut, batch))
    assert cost.macs(graph.after(plan)).whole == pytest.approx(counted_macs(cut, batch))
    assert cost.parameters(graph, model)(widths) == pytest.approx(sum(x.numel() for x in cut.parameters()))


@pytest.mark.parametrize("name", CASES)
def test_a_rule_frees_the_right_channels(name):
    model, batch = oracles.enlivened(plain_copy(CASES[name].build())), CASES[name].example()
    graph = trace(model, batch)

    free = {
        layer.name if layer.outputs.all() else f"{layer.name}:{np.count_nonzero(layer.outputs)}"
        for layer in graph.layers
        if layer.outputs.any()
    }
    assert free == set(CASES[name].free.split())
    assert_right(model, graph, batch)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.free])
def test_a_case_prunes_trains_and_reloads(name, tmp_path):
    case = CASES[name]
    model, other = case.build().eval(), case.example(3)
    pruned = secateur.prune(model, [case.example(32)], keep_macs=0.85, runtime=TORCH).model
    secateur.storage.save(pruned, tmp_path / "out")

    assert counted_macs(pruned, other) <= 0.85 * counted_macs(model, other)
    assert other.run(pruned).shape == other.run(model).shape
    assert torch.equal(other.run(secateur.load(tmp_path / "out", model=case.build())), other.run(pruned))
    other.run(pruned.train()).square().mean().backward()
    assert all(x.grad.isfinite().all() for x in pruned.parameters() if x.grad is not None)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.free])
def test_auto_finds_the_channels_that_nothing_reads(name):
    case = CASES[name]
    model, other = oracles.enlivened(plain_copy(case.build())), case.example(3)
    graph = trace(model, case.example())
    model, plan = oracles.with_unread_channels(model, graph)
    budget = sum(len(plan.get(group, group.units)) for group in graph.groups)
    pruned = secateur.prune(model, [case.example(64)], keep_channels=budget, round_to=1, runtime=TORCH).model
    assert oracles.relative_error(other.run(model), other.run(pruned)) < 0.01


@settings(max_examples=100)
@given(networks.recipes)
def test_the_graph_of_a_random_network_is_right(recipe):
    torch.manual_seed(0)
    model, batch = oracles.enlivened(networks.composed(recipe)), Batch((torch.randn(2, 3, 4, 4),))
    graph = trace(model, batch)

    assert graph.groups
    assert_right(model, graph, batch)


def test_the_oracles_catch_a_wrong_tie(monkeypatch):
    monkeypatch.setitem(secateur.graph.rules.RULES, "roll", secateur.graph.rules.elementwise.like_first)
    model, batch = CASES["rolled channels"].build(), CASES["rolled channels"].example()
    graph = trace(model, batch)

    assert oracles.zeroing_error(model, graph, batch) > 0.1
    assert oracles.shuffling_error(model, graph, batch) > 0.1
