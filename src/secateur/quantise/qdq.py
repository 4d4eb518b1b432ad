"""ONNX's QDQ form: unsigned activations with one range each, and signed weights with one for each output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from secateur.quantise.float_graph import FloatGraph, attributes
from secateur.quantise.placement import Placement, activations, is_layer, output_axis

Range = tuple[float, float]
STEPS = 255


@dataclass(frozen=True, eq=False)
class IntegerWeights:
    values: np.ndarray
    scales: np.ndarray
    bias: np.ndarray | None
    """In float."""


def step_of(limits: Range) -> np.ndarray:
    return np.array(max(limits[1] - limits[0], 1e-12) / STEPS, np.float32)


def written(
    graph: FloatGraph,
    placement: Placement,
    ranges: Mapping[str, Range],
    weights_of: Callable[[NodeProto, float], IntegerWeights],
) -> bytes:
    """`weights_of` takes a layer and the step of its input."""
    nodes, constants = list[NodeProto](), dict(graph.constants)

    def parameters(name: str, scale: np.ndarray, zero: np.ndarray) -> list[str]:
        constants.update({f"{name}_scale": scale, f"{name}_zero_point": zero})
        return [f"{name}_scale", f"{name}_zero_point"]

    def dequantised(name: str, values: np.ndarray, scales: np.ndarray, axis: int = 0) -> str:
        constants[f"{name}_quantized"] = values
        inputs = [f"{name}_quantized", *parameters(name, scales, np.zeros(scales.shape, values.dtype))]
        nodes.append(helper.make_node("DequantizeLinear", inputs, [name], axis=axis))
        return name

    def before(name: str) -> str:
        """An integer node's result gives up its name, so that float users too get it dequantised."""
        return f"{name}_float" if name in placement.results else name

    def after(name: str) -> str:
        return name if name in placement.results else f"{name}_dequantized"

    def quantise(name: str, slope: float = 1) -> None:
        if name in placement.tensors:
            step = step_of(limits := ranges[placement.tensors[name]])
            own = parameters(name, step, np.array(np.round(-limits[0] / step), np.uint8))
            first = (
                parameters(f"{name}_sum", np.array(step / slope, np.float32), constants[own[1]])
                if slope != 1
                else own
            )
            nodes.append(helper.make_node("QuantizeLinear", [before(name), *first], [f"{name}_quantized"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}_quantized", *own], [after(name)]))

    for given in graph.model.graph.input:
        quantise(given.name)
    for old in graph.nodes:
        node, stem = NodeProto(), old.output[0]
        node.CopyFrom(old)
        node.output[:] = map(before, old.output)
        if stem in placement.nodes:
            node.input[: len(activations(old))] = map(after, activations(old))
            if is_layer(graph, old):
                step = step_of(ranges[placement.tensors[old.input[0]]])
                weights = weights_of(old, float(step))
                node.input[1:] = [dequantised(f"{stem}_w", weights.values, weights.scales, output_axis(old))]
                if weights.bias is not None:
                    bias = np.round(weights.bias / (step * weights.scales)).astype(np.int32)
                    node.input.append(dequantised(f"{stem}_b", bias, step * weights.scales, 0))
        if stem in placement.nodes and old.op_type == "HardSigmoid":
            # It has no integer kernel. A sum has, whose range does the clipping and whose step the slope.
            given = {"alpha": 0.2, "beta": 0.5} | attributes(old)
            shift = dequantised(
                f"{stem}_shift", np.array(1, np.uint8), np.array(given["beta"] / given["alpha"], np.float32)
            )
            nodes.append(helper.make_node("Add", [node.input[0], shift], node.output))
            quantise(stem, given["alpha"])
        else:
            nodes.append(node)
            for name in old.output:
                quantise(name)
    return graph.serialised(nodes, constants)
