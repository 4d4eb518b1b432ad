"""Machines other than a Linux CPU, as far as one can stand in for them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from devices import MisplacedError, pretend_device
from jobs import prepare
from methods.nets import Mixed, chain, labelled, quick_methods, trained
from torch import nn

import secateur
from secateur.calibration.batches import samples_that_fit
from secateur.cli import session
from secateur.data import Batch
from secateur.deploy import Builder
from secateur.graph import trace
from secateur.graph.record import record
from secateur.graph.tape import execute
from secateur.importance.damage import Terms
from secateur.methods import Auto


def prune_away(model, device, **options):
    data = labelled(256)
    return secateur.prune(
        model, data, keep_macs=0.7, device=device, runtime=secateur.Runtime("torch"), **options
    )


@pytest.mark.parametrize("method", [Auto(), *quick_methods()], ids=lambda method: method.name)
def test_each_method_keeps_its_tensors_on_the_working_device(method, brief_timing):
    model = Mixed().eval() if method.name == "auto" else trained(chain(8, 8))
    with pretend_device() as device:
        result = prune_away(model, device, method=method, epochs=0.5, val=labelled(64, seed=1))
        assert result.report["device"] == str(device)
        assert {x.device for x in result.model.state_dict().values()} == {torch.device("cpu")}


def test_callbacks_are_called_on_the_device_that_the_model_came_from(brief_timing):
    images, weights = labelled()[0], torch.ones(3)
    callbacks = {
        "evaluate": lambda model: model(images).detach().sum(),
        "loss": lambda output, target: output.mean() + (output.detach() @ weights).mean(),
    }
    with pretend_device() as device:
        assert "score" in prune_away(chain(8, 8), device, epochs=0.5, **callbacks).report


def test_a_table_left_on_the_host_is_caught(monkeypatch):
    monkeypatch.setattr(Terms, "of", lambda x, *_: Terms(torch.from_numpy(x.stats.units)))
    with pretend_device() as device, pytest.raises(MisplacedError, match="index_add_ mixes"):
        prune_away(chain(8, 8), device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x.cpu() @ x,
        lambda x: torch.ones(3)[x > 0],
        lambda x: x.numpy(),
        lambda x: np.asarray(x[1:] * 2),
    ],
)
def test_the_pretend_device_fails_where_cuda_does(mistake):
    with pretend_device() as device:
        x = torch.ones(3).to(device)
        assert (x * torch.tensor(2))[torch.arange(2)].cpu().numpy().tolist() == [2, 2]
        with pytest.raises(MisplacedError):
            mistake(x)


def test_a_device_does_not_move_the_default_timing():
    with pretend_device() as device:
        job = prepare(chain(4), labelled(), Auto(), device=device)
        assert Builder(job, None).runtime == secateur.Runtime("onnxruntime", "cpu")


@pytest.mark.parametrize(("free", "samples"), [(300 << 20, 100), (80 << 30, 3072)])
def test_a_cuda_batch_follows_the_free_memory_and_all_that_backward_keeps(monkeypatch, free, samples):
    layers = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)) for _ in range(15))
    graph = trace(nn.Sequential(*layers), Batch((torch.randn(2, 4, 64, 64),)))  # 16 maps of 64 KiB a sample
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 << 30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    assert samples_that_fit(graph, torch.device("cuda")) == samples


def test_an_rnn_is_replayed_for_its_gradient_as_cudnn_needs(monkeypatch):
    class Reader(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x).relu())[0])

    def as_cudnn(func, arguments):
        if func is torch.ops.aten.lstm.input and arguments["input"].requires_grad:
            modes.add((arguments["train"], arguments["dropout"]))
        return execute(func, arguments)

    stem, modes = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 8)), set()
    model = Reader(stem, nn.LSTM(8, 6, 2, batch_first=True, dropout=0.5, proj_size=4), nn.Linear(4, 2))
    monkeypatch.setattr("secateur.graph.replay.execute", as_cudnn)
    Auto().score(prepare(model, torch.randn(256, 5, 3), Auto(), device="cpu"))
    assert modes == {(True, 0)}


@pytest.mark.parametrize(
    ("device", "local", "gpus", "outcome"),
    [
        (None, 2, 2, 1),
        ("cuda", 2, 2, 1),
        ("cuda:0", 2, 2, "cuda:0"),
        ("cuda", 2, 1, "1 GPU"),
        ("cuda:3", 1, 4, 3),
    ],
)
def test_no_two_processes_share_a_gpu(monkeypatch, device, local, gpus, outcome):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
    monkeypatch.setenv("LOCAL_RANK", str(local - 1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if isinstance(outcome, int):
        assert session._own_gpu(device) == outcome
    else:
        with pytest.raises(secateur.SecateurError, match=outcome):
            session._own_gpu(device)


def test_a_source_line_is_named_alike_on_windows():
    class Net(nn.Module):
        def forward(self, x):
            return x.sin()

    Net.forward.__code__ = Net.forward.__code__.replace(co_filename=r"C:\Users\me\nets\net.py")
    assert record(Net(), Batch((torch.ones(2),))).ops[0].source.startswith("nets/net.py:")


PRECISION = """
import torch
from torch import backends as b
from secateur.precision import with_tf32_convolutions, without_tf32

def read(getter):
    try:
        return getter()
    except RuntimeError:
        return "unreadable"

def older():
    getters = lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision
    return [read(getter) for getter in getters]

def newer():
    kernels = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv
    return [kernel.fp32_precision for kernel in kernels]

for setting in [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = False",
    "torch.set_float32_matmul_precision('highest'); b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.conv.fp32_precision = 'ieee'; b.mkldnn.matmul.fp32_precision = 'bf16'",
]:
    exec(setting)
    before = older(), newer()
    with without_tf32():
        assert set(newer()) == {"ieee"}, setting
        if "unreadable" not in before[0]:
            assert older() == [False, False, "highest"], setting
            with b.cudnn.flags(enabled=False):
                pass
            with with_tf32_convolutions(), b.cudnn.flags():
                assert newer()[0] == "tf32", setting
            assert "tf32" not in newer(), setting
    assert (older(), newer()) == before, setting
"""


def test_both_tf32_interfaces_work_during_a_call_and_are_left_as_they_were():
    assert subprocess.run([sys.executable, "-c", PRECISION], capture_output=True, text=True).stderr == ""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_model_that_needs_the_cpu_stays_there(brief_timing):
    model, table = chain(8, 8), torch.ones(3)
    assert prune_away(model, None).report["device"] == "cuda:0"
    model.register_forward_hook(lambda _, __, output: output + table)
    assert prune_away(model, None).report["device"] == "cpu"
    assert secateur.inspect(model, labelled()).report["groups"]
    with pytest.raises(secateur.SecateurError, match="does not run"):
        prune_away(model, "cuda")
