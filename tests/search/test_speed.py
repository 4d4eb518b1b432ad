"""The searches that rest on timings, against scripted machines."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import secateur
from secateur.allocate import latency, probes
from secateur.allocate.latency import KINDS, LatencyModel, fitted, latency_model
from secateur.backends import Executable, Flat, Latency, Runtime
from secateur.errors import BudgetError
from secateur.methods import L1, Auto
from secateur.search import speed

MACS_ONLY = LatencyModel({kind: float(kind in KINDS[:3]) for kind in KINDS}, multiple=4)


def network(blocks=3):
    stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU())
    return nn.Sequential(stem, *(probes.basic(16) for _ in range(blocks)), nn.Conv2d(16, 4, 1)).eval()


def convolutions(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]


def milliseconds(model):
    """A cost for each layer, which `MACS_ONLY` knows nothing of."""
    return sum(1500 + layer.weight.numel() for layer in convolutions(model))


@pytest.fixture
def machine(monkeypatch):
    def install(duration):
        def timed(self, executables, seconds):
            times = [duration(x.flat.model) for x in executables]
            return [Latency(t, (t, t), times[0] / t, (times[0] / t,) * 2, 9) for t in times]

        monkeypatch.setattr(Runtime, "benchmark", timed)
        monkeypatch.setattr(speed, "latency_model", lambda *_: MACS_ONLY)

    return install


def prune(model, **options):
    return secateur.prune(model, torch.randn(16, 3, 8, 8), runtime=Runtime("torch"), device="cpu", **options)


@pytest.mark.parametrize("method", ["auto", "l1"])
@pytest.mark.parametrize("ratio", [1.2, 1.6])
def test_the_promise_holds_though_the_latency_model_is_wrong(machine, method, ratio):
    machine(milliseconds)
    model = network(blocks=10)  # so that losing one is a small step
    result = prune(model, speedup=ratio, method=method, epochs=0)
    assert ratio <= milliseconds(model) / milliseconds(result.model) < 1.2 * ratio
    assert all(layer.out_channels % 4 == 0 for layer in convolutions(result.model))


@pytest.mark.parametrize("method", [Auto, L1])
def test_a_timing_that_falls_short_repeats_no_repair_or_training(machine, monkeypatch, method):
    machine(milliseconds)
    timed, finals, recovered = Runtime.benchmark, [], []

    def slower_at_first(self, executables, seconds):
        before, after = timed(self, executables, seconds)
        finals.extend([seconds] * (seconds == speed._FINAL_SECONDS))
        return [before, replace(after, speedup=1.1) if len(finals) == 1 else after]

    class Counted(method):
        def recover(self, *arguments):
            recovered.append(True)
            return super().recover(*arguments)

    monkeypatch.setattr(Runtime, "benchmark", slower_at_first)
    prune(network(), speedup=1.2, method=Counted(), epochs=1)
    assert len(finals) == 3  # the draft that fell short, one that did not, and what ships
    assert len(recovered) == 1


def test_a_resumed_run_keeps_the_plan(machine, tmp_path):
    model, results = network(), []
    for duration in (milliseconds, lambda model: milliseconds(model) ** 3):
        machine(duration)
        torch.manual_seed(0)
        results.append(prune(model, speedup=1.2, epochs=1, checkpoints=tmp_path))
    torch.testing.assert_close(*(x.model.state_dict() for x in results), atol=0, rtol=0)


def test_removed_blocks_are_saved_and_reload(machine, tmp_path):
    machine(milliseconds)
    result, x = prune(network(), speedup=3), torch.randn(2, 3, 8, 8)
    assert result.report["removed_blocks"]
    result.save(tmp_path / "out")
    assert torch.equal(secateur.load(tmp_path / "out", model=network())(x), result.model(x))


def test_a_ratio_out_of_reach_names_one_that_can_be_met(machine):
    machine(milliseconds)
    with pytest.raises(BudgetError, match="the most within reach is") as refusal:
        prune(network(), speedup=50)
    most = float(str(refusal.value).split()[-1])
    assert prune(network(), speedup=most).report["latency"]["after"]["speedup"] >= most


def test_no_timing_changes_the_plan_for_a_size_budget(machine):
    model, results = network(), []
    for duration in (milliseconds, lambda model: 1 / milliseconds(model)):
        machine(duration)
        torch.manual_seed(0)
        results.append(prune(model, keep_macs=0.6).model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_the_search_stops_near_the_aim_on_a_noisy_machine():
    noise = np.random.default_rng(0)
    limit, _ = speed.search_limit(
        lambda x: noise.normal(1, 0.01) / (0.3 + 0.7 * x**0.5), (0.01, 2.7), (1, 1), aim=1.5
    )
    assert 1 / (0.3 + 0.7 * limit**0.5) == pytest.approx(1.52, abs=0.05)


def test_the_fit_recovers_a_machines_prices_and_its_preferred_multiple():
    prices = [0.01, 0.015, 0.1, 0.2, 0.05, 0.02, 0.6, 900]

    def time(chosen):
        return np.array([np.dot(latency._amounts(x), prices) * (1.3 if x[1] % 16 else 1) for x in chosen])

    model = fitted(time)
    assert model.multiple == 16
    assert list(model.prices.values()) == pytest.approx(prices, rel=0.01)


def test_a_runtime_is_measured_once_and_again_if_its_file_is_spoilt(monkeypatch):
    calls, runtime = [], Runtime("torch", batch_size=7)

    def build(model, example):
        return Executable(Flat(model, example))

    monkeypatch.setattr(
        latency, "fitted", lambda time: calls.append(time([(probes.basic, 4, 4)])) or MACS_ONLY
    )
    assert latency_model(runtime, build) == latency_model(runtime, build) == MACS_ONLY
    assert len(calls) == 1
    latency._cache_file(runtime).write_text("{")
    assert latency_model(runtime, build) == MACS_ONLY
    assert len(calls) == 2
