"""What a model is made of, and what each part costs."""

import math
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur.backends import Runtime
from secateur.backends.flat import resized
from secateur.data import Batch
from secateur.graph import ExecutionPath, Graph, Placement, Program, Tape, evaluating

_MOST_STAGES = 20
_LARGEST_STAGE = 0.25
_TIMED_PASSES = 20
_TIMED_SECONDS = 0.5


def macs_by_operator(path: ExecutionPath, batch_size: int) -> np.ndarray:
    """For one sample."""
    macs = np.zeros(len(path.tape.ops))
    for term in path.macs:
        macs[term.op] += term.count / batch_size
    return macs


def macs_by_stage(path: ExecutionPath, batch_size: int, names: list[str]) -> list[int]:
    """From the start of each stage to that of the next."""
    starts = {call.module: call.ops.start for call in reversed(path.tape.calls)}
    stage = np.zeros(len(path.tape.ops), int)
    for place, name in enumerate(names):
        stage[starts.get(name, len(stage)) :] = place
    return np.bincount(stage, macs_by_operator(path, batch_size), len(names)).round().astype(int).tolist()


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def peak_activation_bytes(tape: Tape, batch_size: int) -> int:
    """For one sample, if each activation is freed after its last use."""

    def allocated(index: int) -> int:
        op = tape.ops[index]
        if any(returned.alias_info for returned in op.func._schema.returns):
            return 0
        outputs = (tape.values[value] for value in op.outputs)
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in outputs if x.live)

    return max(held + allocated(index) for index, held in Program(tape).bytes_before().items()) // batch_size


def layers(graph: Graph, model: nn.Module) -> list[dict[str, Any]]:
    macs, parameters = macs_by_operator(graph.path, graph.batch_size), dict(model.named_parameters())
    by_weight: Counter[str] = Counter()
    for layer in graph.path.layers:
        by_weight[layer.weight] += round(macs[layer.op])
    return [
        {
            "name": layer.name,
            "channels": layer.outputs.size,
            "prunable": int(np.count_nonzero(layer.outputs)),
            "macs": by_weight[layer.weight],
            "parameters": parameters[layer.weight].numel() if layer.weight in parameters else 0,
            "groups": [group.name for group in graph.groups_on(layer.outputs)],
        }
        for layer in graph.layers
    ]


def stages(graph: Graph) -> list[str]:
    """Submodules that divide the pass into a few like parts."""
    macs = macs_by_operator(graph.path, graph.batch_size)
    spans: dict[str, range] = {}
    for call in graph.path.tape.calls:
        spans.setdefault(call.module, call.ops)

    def within(parent: str) -> list[str]:
        inner = {name for name in spans if name.startswith(f"{parent}." if parent else "")}
        outermost = (name for name in inner if not inner.intersection(_ancestors(name)))
        return [name for name in outermost if cost(name)]

    def cost(name: str) -> float:
        return macs[spans[name].start : spans[name].stop].sum()

    def split(name: str) -> list[str]:
        return (cost(name) > _LARGEST_STAGE * macs.sum() and within(name)) or [name]

    chosen = within("")
    while True:
        finer = [part for name in chosen for part in split(name)]
        if finer == chosen or len(finer) > _MOST_STAGES:
            return sorted(chosen, key=lambda name: spans[name].start)
        chosen = finer


def _ancestors(name: str) -> list[str]:
    return [name[:index] for index, letter in enumerate(name) if letter == "."]


def stage_milliseconds(model: nn.Module, names: list[str], example: Batch, runtime: Runtime) -> list[float]:
    """In PyTorch, from the start of each stage to that of the next: the least of a few passes."""
    placement, modules = Placement.of(model), dict(model.named_modules())
    batch = placement(resized(example, runtime.batch_size))
    marks: list[tuple[int, float]] = []

    def mark(stage: int, *_: Any) -> None:
        if placement.device.type != "cpu":
            torch.accelerator.synchronize(placement.device)
        marks.append((stage, time.perf_counter()))

    passes: list[np.ndarray] = []
    deadline = time.perf_counter() + _TIMED_SECONDS
    with evaluating(model), ExitStack() as hooks:
        for stage, name in enumerate(names):
            if name in modules:
                hooks.enter_context(modules[name].register_forward_pre_hook(partial(mark, stage)))
        while len(passes) < 2 or (len(passes) < _TIMED_PASSES and time.perf_counter() < deadline):
            passes.append(seconds := np.zeros(len(names)))
            marks.clear()
            batch.run(model)
            mark(-1)
            for (stage, start), (_, end) in pairwise(marks):
                seconds[stage] += end - start
    return (1000 * np.min(passes, 0)).tolist()
