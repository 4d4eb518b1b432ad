"""An INT8 file from a float32 one: ranges and rounding from calibration, and float for what would suffer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import NodeProto

from secateur.backends import Executable, Runtime
from secateur.calibration import Calibration, InputStats, heap
from secateur.calibration.curvature import back_propagate
from secateur.graph import Consumer
from secateur.quantise.float_graph import FloatGraph, attributes
from secateur.quantise.matching import match
from secateur.quantise.placement import GATES, output_axis, place
from secateur.quantise.qdq import IntegerWeights, Range, written
from secateur.quantise.ranges import Histogram
from secateur.quantise.rounding import rounded
from secateur.tasks import Task

_SEVEN_BITS, _EIGHT_BITS = 63, 127


class Quantiser:
    def __init__(self, float32: Executable, runtime: Runtime, calibration: Calibration, task: Task) -> None:
        self._graph, self._most = _float_graph(float32, runtime), _largest_weight(runtime)
        self._weights: dict[str, IntegerWeights] = {}
        names = {self._graph.rearranged.get(name, name) for name in place(self._graph).tensors}
        gates = {node.output[0] for node in self._graph.nodes if node.op_type in GATES}
        names -= gates
        matches = match(self._graph, sorted(names), float32.flat, calibration) if names else {}
        histograms, statistics = _gathered(calibration, task, {x[0] for x in matches.values() if x})
        best = {value: histogram.best() for value, histogram in sorted(histograms.items())}
        found = {name: best[values[0]] if values else ((0, 0), np.inf) for name, values in matches.items()}
        self._ranges = {name: limits for name, (limits, _) in found.items()} | dict.fromkeys(gates, (0, 1))
        self._harm = {name: harm for name, (_, harm) in found.items()}
        self._statistics = {
            name: statistics[x] for name, values in matches.items() for x in values if x in statistics
        }

    def files(self) -> Iterator[bytes]:
        """Ever more careful ones: each leaves more of the most harmful tensors in float."""
        order = sorted(self._harm, key=lambda name: -self._harm[name])
        unknown, count = int(np.isinf(list(self._harm.values())).sum()), 0
        while (placement := place(self._graph, order[: unknown + count])).nodes:
            yield written(self._graph, placement, self._ranges, self._rounded)
            count += 1 + count // 2

    def _rounded(self, layer: NodeProto, step: float) -> IntegerWeights:
        if layer.output[0] not in self._weights:
            stats = self._statistics.get(layer.input[0])
            self._weights[layer.output[0]] = _integer_weights(self._graph, self._most, stats, layer, step)
        return self._weights[layer.output[0]]


def uncalibrated(float32: Executable, runtime: Runtime) -> bytes:
    """A file to time. Its ranges are made up, which changes its outputs and not its speed."""
    graph = _float_graph(float32, runtime)
    placement = place(graph)
    ranges: dict[str, Range] = dict.fromkeys(placement.tensors.values(), (0, 1))
    return written(graph, placement, ranges, partial(_integer_weights, graph, _largest_weight(runtime), None))


def _float_graph(float32: Executable, runtime: Runtime) -> FloatGraph:
    assert float32.file is not None
    sizes = dict(zip(float32.flat.input_names(), (x.shape for x in float32.flat.example.inputs), strict=True))
    return FloatGraph(
        float32.file, sizes, packs_images=runtime.name == "onnxruntime" and runtime.measure is None
    )


def saturates() -> bool:
    """Without VNNI, an x86 processor sums two products in 16 bits, which 8-bit weights can overflow."""
    able = torch.cpu.get_capabilities()
    return bool(able.get("avx2")) and not (able.get("avx512_vnni") or able.get("avx_vnni"))


def _largest_weight(runtime: Runtime) -> int:
    return _SEVEN_BITS if saturates() or runtime.measure is not None else _EIGHT_BITS


def _integer_weights(
    graph: FloatGraph, most: int, stats: InputStats | None, layer: NodeProto, step: float
) -> IntegerWeights:
    weight, *bias = (graph.constants[name] for name in layer.input[1:])
    weight = weight.swapaxes(0, output_axis(layer))
    if stats is not None and (
        stats.layer is None or len(stats.units) != weight.shape[1] * stats.layer.groups
    ):
        stats = None
    offsets = bias[0] if bias else None if layer.op_type == "MatMul" else np.zeros(len(weight), np.float32)
    # A depthwise kernel widens before it multiplies, so it cannot overflow.
    if weight.shape[1] == 1 < attributes(layer).get("group", 1) == len(weight):
        most = _EIGHT_BITS
    found = rounded(weight, offsets, step, most, stats)
    return IntegerWeights(found.values.swapaxes(0, output_axis(layer)), found.scales, found.bias)


def _gathered(
    calibration: Calibration, task: Task, values: set[int]
) -> tuple[dict[int, Histogram], dict[int, InputStats]]:
    """A histogram for each of `values`, and the statistics of each layer's input."""
    path, histograms = calibration.graph.path, {value: Histogram(calibration.device) for value in values}
    watchers: dict[int, Any] = {value: x.watch for value, x in histograms.items()}
    statistics = dict[int, InputStats]()

    def observing(stats: InputStats, inner: Any, result: torch.Tensor, source: torch.Tensor) -> Any:
        stats.observe(source, len(source))
        return inner(result) if inner else lambda _: None

    for layer in path.layers:
        source, result = path.tape.ops[layer.op].inputs[0], path.tape.ops[layer.op].outputs[0]
        consumer = Consumer(layer.op, source, layer.dim, np.arange(layer.inputs.size))
        if source not in statistics and (stats := InputStats(consumer, layer, True, calibration)).centred:
            statistics[source] = stats
            watchers[result] = partial(observing, stats, watchers.get(result))
    for recorded in calibration.passes(calibration.samples, "Calibrating INT8"):
        for value, given in zip(path.tape.inputs, recorded.batch.inputs, strict=True):
            if value in histograms:  # an input has no gradient here, so nothing of it is clipped
                histograms[value].watch(given)(torch.zeros_like(given))
        back_propagate(recorded, task, watchers)
    heap.trim()
    for stats in statistics.values():
        stats.finish()
    return histograms, statistics
