"""A small problem for the training tests. As a script, it trains in a process of its own."""

import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from secateur.data import as_samples
from secateur.distributed import leave
from secateur.tasks.classification.predictions import evaluate
from secateur.train import Checkpoints, Teacher, Training, fit


def network(width=8, dropout=0.0, norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        norm(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(width, 3),
    )


def tinted(count=96):
    """Noise, whose class is its brightest colour."""
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return noise + torch.eye(3)[labels][:, :, None, None], labels


def samples(count=96):
    return as_samples(tinted(count), network())


def same_weights(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


def long_run(checkpoints, on_read=lambda: None):
    """Two calls of `fit` on models of different shapes, as an iterative method makes them."""
    clean = samples()

    def read(batches):
        for batch in clean.read(batches):
            on_read()
            yield batch

    finished = checkpoints.load() or []
    while len(finished) < 2:
        model, settings = network(8 - len(finished), dropout=0.2), Training(2, batch_size=16)
        history = fit(
            model, replace(clean, read=read), settings, checkpoints=checkpoints / str(len(finished))
        )
        finished.append((model.state_dict(), history.losses))
        checkpoints.save(finished)
    return finished


def shared_work():
    """Results that should not depend on the number of processes, and one that all must agree on."""
    exact = Training(2, batch_size=16, augment=False, mixed_precision=False, optimiser="sgd")
    plain, normed = network(norm=nn.Identity), network(dropout=0.2)
    losses = fit(plain, samples(), exact).losses
    fit(normed, samples(), Training(1, batch_size=16, keep_statistics=False), teacher=Teacher(network(12)))
    return {
        "losses": losses,
        "plain": plain.state_dict(),
        "normed": normed.state_dict(),
        "probabilities": evaluate(plain, samples(50)).top_probabilities,
        "one_batch": evaluate(plain, samples(5)).classes,
    }


def interrupter(reads, interrupt):
    countdown = iter(range(reads, -(10**6), -1))
    return lambda: next(countdown) == 0 and interrupt()


def press_ctrl_c():
    raise KeyboardInterrupt


def _as_rank(folder, rank):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    results = shared_work()
    results["unbroken"] = long_run(Checkpoints())
    checkpoints = Checkpoints(folder / f"checkpoints-{rank}", every=0)  # as on machines with no shared disk
    try:
        long_run(checkpoints, interrupter(10, press_ctrl_c))
    except KeyboardInterrupt:
        results["resumed"] = long_run(checkpoints)
    torch.save(results, folder / f"{rank}.pt")
    leave()


if __name__ == "__main__":
    torch.set_num_threads(1)
    task, folder, number = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if task == "rank":
        _as_rank(folder, number)
    else:
        long_run(
            Checkpoints(folder, every=0), interrupter(number, lambda: os.kill(os.getpid(), signal.SIGKILL))
        )
