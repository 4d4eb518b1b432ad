"""A runtime's latency as Σ price × amount over kinds of work.

The prices minimise the relative squared error of timings on this machine, by non-negative least squares.
"""

import hashlib
import json
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from scipy.optimize import nnls
from torch import nn

from secateur import distributed
from secateur.allocate import cost, probes
from secateur.allocate.probes import Probe
from secateur.allocate.shapes import LayerShape, elements, shapes_of
from secateur.backends import Executable, Runtime
from secateur.data import Batch
from secateur.graph import Graph, Layer, trace
from secateur.graph.parts import Term
from secateur.progress import track

Build = Callable[[nn.Module, Batch], Executable]

KINDS = ("spatial", "pointwise", "depthwise", "weights", "maps", "fusible", "others", "calls")
"""MACs of three kinds; elements of weights, of layers' maps and of other operators' results; and layers."""

_FUSIBLE = {"batch_norm", "relu", "relu6", "hardtanh", "add"}
_MULTIPLES = (4, 8, 16, 32)
_SMOOTH_WIDTH = 96
_TOLERATED_WASTE = 1.06


@dataclass(frozen=True)
class LatencyModel:
    prices: dict[str, float]
    """Nanoseconds for one unit of each kind of work, for one sample of a batch."""
    multiple: int
    """Widths that this divides run at full efficiency."""

    def cost(self, graph: Graph, factors: Sequence[Layer] = ()) -> cost.Cost:
        def priced(work: Iterator[tuple[str, Term]]) -> list[Term]:
            return [replace(term, count=term.count * self.prices[kind]) for kind, term in work]

        return cost.Cost(
            graph, priced(_work(graph)), "nanoseconds", factors, lambda x: priced(_layer_work(x))
        )


def latency_model(runtime: Runtime, build: Build) -> LatencyModel:
    """Measured by one process, and once for each machine, runtime and precision."""
    if runtime.measure is not None:  # the same timer may reach another device tomorrow
        return distributed.on_first(lambda: fitted(partial(_nanoseconds, runtime, build)))
    return distributed.on_first(lambda: _cached(runtime, build))


def fitted(time: Callable[[list[Probe]], np.ndarray]) -> LatencyModel:
    """`time` gives the nanoseconds of each probe."""
    amounts = np.array([_amounts(probe) for probe in probes.SURVEY])
    relative = amounts / time(probes.SURVEY)[:, None]
    scale = relative.max(0)
    prices = nnls(relative / scale, np.ones(len(relative)))[0] / scale
    # Noise can price a kind at nothing, and its channels would then never be cut.
    prices[:3] = prices[:3].clip(prices[:2].max() / 2)

    uneven: list[Probe] = [
        (block, _SMOOTH_WIDTH - multiple % _MULTIPLES[-1], 14)
        for multiple in _MULTIPLES
        for block in (probes.basic, probes.inverted)
    ]
    slowness = time(uneven) / (np.array([_amounts(probe) for probe in uneven]) @ prices)
    waste = (slowness.reshape(-1, 2) / slowness[-2:]).mean(1)
    multiple = next(m for m, share in zip(_MULTIPLES, waste, strict=True) if share < _TOLERATED_WASTE)
    return LatencyModel(dict(zip(KINDS, prices.tolist(), strict=True)), multiple)


def _nanoseconds(runtime: Runtime, build: Build, chosen: list[Probe]) -> np.ndarray:
    built = (probes.probe(*probe) for probe in track(chosen, "Timing the device"))
    latencies = runtime.benchmark([build(model, Batch((x,))) for model, x in built], 0)
    return np.array([1e6 * latency.quartiles_ms[0] / runtime.batch_size for latency in latencies])


def _cached(runtime: Runtime, build: Build) -> LatencyModel:
    file = _cache_file(runtime)
    with suppress(OSError, ValueError, TypeError):
        return LatencyModel(**json.loads(file.read_text()))
    model = fitted(partial(_nanoseconds, runtime, build))
    with suppress(OSError):  # a home folder may be read-only
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(model)))
    return model


def _cache_file(runtime: Runtime) -> Path:
    on_cuda = torch.device(runtime.device).type == "cuda"
    processor = torch.cuda.get_device_name(runtime.device) if on_cuda else torch.cpu.get_capabilities()
    key = repr([platform.node(), processor, runtime, KINDS, *map(version, ("secateur", runtime.name))])
    return user_cache_path("secateur") / f"latency-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _amounts(probe: Probe) -> list[float]:
    model, x = probes.probe(*probe)
    work = list(_work(trace(model, Batch((x.repeat(2, 1, 1, 1),)))))
    return [sum(term.count for found, term in work if found == kind) for kind in KINDS]


def _work(graph: Graph) -> Iterator[tuple[str, Term]]:
    """For one sample."""
    tape, shapes = graph.path.tape, shapes_of(graph)
    for term in graph.path.macs:
        if term.op in shapes:
            yield from _layer_work(shapes[term.op])
        else:
            yield "pointwise", replace(term, count=term.count / graph.batch_size)
    for index, op in enumerate(tape.ops):
        if index not in shapes and not op.func.is_view:
            for value in (value for value in op.outputs if tape.values[value].live):
                yield "fusible" if op.name in _FUSIBLE else "others", elements(graph, value, index)


def _layer_work(layer: LayerShape) -> Iterator[tuple[str, Term]]:
    kind = "depthwise" if layer.is_depthwise else "spatial" if layer.is_spatial else "pointwise"
    yield kind, Term(layer.macs, layer.axes, layer.op)
    yield "weights", Term(layer.weights, layer.axes, layer.op)
    yield "calls", Term(1, [], layer.op)
    yield from (("maps", term) for term in layer.maps)
