"""Two real processes against one, and the GPU against the CPU."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def torchrun(*arguments, machines=1):
    """The JSON that two processes print. It does not parse if both do."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={port}", f"--nnodes={machines}", f"--nproc-per-node={2 // machines}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}

    def launch(machine):
        command = [*launcher, f"--node-rank={machine}", "-m", "secateur", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with ThreadPoolExecutor() as pool:
        return json.loads("".join(pool.map(launch, range(machines))))


def assert_same_model(first, second):
    assert Path(first, "plan.json").read_text() == Path(second, "plan.json").read_text()
    weights = (load_file(Path(folder, "weights.safetensors")) for folder in (first, second))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=1e-2)


def test_two_machines_prune_as_one(secateur, own, colours, quickly):
    """Each machine is a launcher of its own."""
    prune = ["prune", *own, "--data", colours, *quickly, "--device", "cpu", "--json"]
    one, two = secateur(*prune, "--out", "one").json, torchrun(*prune, "--out", "two", machines=2)
    assert (one["processes"], two["processes"]) == (1, 2)
    assert one["quality"] == two["quality"]
    assert_same_model("one", "two")


def test_two_processes_train_as_one(secateur, nets, colours):
    """Batch norm and augmentation differ with the split of a batch, so this has neither."""
    settings = ["batch_size=16", "augment=no", "mixed_precision=no", "optimiser=sgd"]
    train = ["train", f"{nets}:without_norm", "--data", colours, "--epochs", 2, "--device", "cpu", "--json"]
    train += [f"--training={setting}" for setting in settings]
    one, two = secateur(*train, "--out", "one").json, torchrun(*train, "--out", "two")
    assert two["training"]["losses"] == pytest.approx(one["training"]["losses"], rel=1e-4)
    assert two["training"]["losses"][1] < two["training"]["losses"][0]
    assert_same_model("one", "two")


def test_two_processes_evaluate_as_one(secateur, nets, colours):
    """At this size the images make several batches, and random weights get only some right."""
    evaluate = [
        "eval",
        f"{nets}:without_norm",
        "--size",
        160,
        *("--mean", 0.45, "--std", 0.225),
        "--data",
        "numbered",
        "--device",
        "cpu",
        "--json",
    ]
    for label, folder in enumerate([*sorted(colours.glob("*/*")), colours / "val/red"]):
        shutil.copytree(folder, f"numbered/{label}")
    one = secateur(*evaluate).json
    assert 0 < one["accuracy"] < 100
    assert torchrun(*evaluate) == one


def test_adaptive_trains_across_processes_after_each_cut(secateur, own, colours, quickly):
    flags = [
        "--method",
        "adaptive",
        "--set",
        "repair=false",
        "--epochs",
        1,
        "--device",
        "cpu",
        "--out",
        "two",
        "--json",
    ]
    report = torchrun("prune", *own, "--data", colours, *quickly, *flags)
    assert sum(step["accepted"] for step in report["method"]["notes"]["steps"]) > 1
    saved = secateur("eval", "two", *own[1:], "--data", colours, "--json").json
    assert saved["accuracy"] == report["quality"]["accuracy"]["after"] > 90


@needs_cuda
def test_cuda_is_the_default_and_tf32_changes_nothing(secateur, own, colours, quickly, monkeypatch):
    prune = ["prune", *own, "--data", colours, *quickly, "--json"]
    secateur(*prune, "--device", "cpu", "--out", "cpu")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    report = secateur(*prune, "--out", "cuda").json
    assert report["device"] == report["latency"]["runtime"]["device"] == "cuda:0"
    assert_same_model("cpu", "cuda")


@needs_cuda
def test_a_model_trained_on_cuda_scores_on_the_cpu(secateur, nets, colours):
    flags = ["--training", "batch_size=16", "--out", "a", "--json"]
    assert secateur("train", f"{nets}:Net", "--data", colours, *flags).json["device"] == "cuda:0"
    score = secateur("eval", "a", "--factory", f"{nets}:Net", "--data", colours, "--device", "cpu", "--json")
    assert score.json["accuracy"] > 90
