import math
import random

import pytest
import torch
from torch import nn

from secateur.backends import Executable, Flat, Runtime
from secateur.backends.exporting import exported
from secateur.backends.timing import MIN_ROUNDS, benchmark
from secateur.data import Batch, tensors_in
from secateur.errors import SecateurError

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def built(runtime, model, example):
    flat, backend = Flat(model, example), runtime.backend
    return exported(flat, backend, "{}", "ONNX", None)[0] if backend.runs_files else Executable(flat)


class Machine:
    """A simulated clock. `load` gives the slow-down at each moment."""

    def __init__(self, load):
        self.now, self.load = 0.0, load

    def job(self, seconds, first_call=0.0):
        delays = iter([first_call])

        def run():
            self.now += seconds * self.load(self.now) + next(delays, 0)

        return run

    def benchmark(self, *jobs, seconds=2):
        return benchmark(jobs, seconds, clock=lambda: self.now)


def test_a_slow_first_call_is_not_counted():
    machine = Machine(lambda _: 1)
    slow, quick = machine.benchmark(machine.job(0.004), machine.job(0.001, first_call=5), seconds=0)
    assert (slow.median_ms, *quick.quartiles_ms) == pytest.approx((4, 1, 1))
    assert (slow.speedup, quick.speedup, quick.rounds) == pytest.approx((1, 4, MIN_ROUNDS))


def test_the_ratio_survives_drift_and_stalls():
    noise, covered = random.Random(0), 0
    for _ in range(100):
        machine = Machine(lambda now: (2 + math.sin(3 * now)) * (20 if noise.random() < 0.005 else 1))
        slow, quick = machine.benchmark(machine.job(0.006), machine.job(0.004), seconds=4)
        assert slow.quartiles_ms[1] > 1.5 * slow.quartiles_ms[0]
        assert quick.speedup == pytest.approx(1.5, rel=0.05)
        covered += quick.speedup_interval[0] <= 1.5 <= quick.speedup_interval[1]
    assert covered >= 90


@pytest.mark.parametrize(
    "runtime",
    [
        Runtime("onnxruntime", "cpu", 3, 2),
        Runtime("openvino", "cpu", 3, 2),
        Runtime("torch", "cpu", 3, 2),
        pytest.param(Runtime("torch", "cuda", 3), marks=needs_cuda),
    ],
    ids=str,
)
def test_a_runner_runs_the_model_in_eval_mode(runtime, capfd):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 8, 8)
    run = runtime.runner(built(runtime, model, Batch((x,))))
    output = torch.as_tensor(run()[0]) if runtime.backend.runs_files else tensors_in(run())[0].cpu()
    assert model.training
    torch.testing.assert_close(output, model.eval()(x[[0, 1, 0]]), atol=1e-2, rtol=0)
    assert capfd.readouterr() == ("", "")


def test_torch_gets_the_threads_asked_for_and_gives_them_back():
    seen, model, before = set(), nn.Linear(2, 2), torch.get_num_threads()
    model.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    runtime = Runtime("torch", threads=before + 1)
    runtime.benchmark([built(runtime, model, Batch((torch.ones(1, 2),)))], seconds=0)
    assert (seen, torch.get_num_threads()) == ({before + 1}, before)


def test_a_model_that_onnx_cannot_express_still_runs_in_torch():
    class Eigenvalues(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    example = Batch((torch.eye(3)[None],))
    with pytest.raises(SecateurError, match="cannot export Eigenvalues to ONNX"):
        built(Runtime(), Eigenvalues(), example)
    assert Runtime("torch").runner(built(Runtime("torch"), Eigenvalues(), example))().tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "tensorrt"},
        {"device": "cuda"},
        {"threads": 0},
        {"precision": "int4"},
        {"name": "torch", "precision": "int8"},
        {"name": "torch", "measure": "timer"},
        {"measure": ""},
        {"measure": "'open"},
    ],
)
def test_a_bad_runtime_is_refused(settings):
    with pytest.raises(SecateurError):
        Runtime(**settings)


def test_a_model_that_onnx_cannot_express_is_refused_in_silence(capfd):
    class Spectral(torch.nn.Linear):
        def forward(self, x):
            return torch.linalg.eigvalsh(super().forward(x).view(-1, 2, 2))

    with pytest.raises(SecateurError):
        built(Runtime(), Spectral(4, 4), Batch((torch.randn(2, 4),)))
    assert capfd.readouterr().out == ""
