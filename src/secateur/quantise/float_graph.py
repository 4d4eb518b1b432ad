"""A float32 ONNX graph, rewritten so that more of it meets a runtime's integer kernels."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from secateur.backends.onnx_runtime import open_session

_PACKED_CHANNELS = 4
"""An integer dot product takes this many at once."""


class FloatGraph:
    def __init__(self, file: bytes, sizes: Mapping[str, Sequence[int]], *, packs_images: bool) -> None:
        """`sizes` has each input's, as it was timed. Packing an image then needs even sides."""
        self.model = onnx.shape_inference.infer_shapes(_folded(file))
        graph = self.model.graph
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        graph.ClearField("initializer")
        types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
        self.shapes = {
            name: [dim.dim_value for dim in kind.shape.dim]
            for name, kind in types.items()
            if kind.elem_type == TensorProto.FLOAT and name not in self.constants
        }
        """Of each float activation. A size that varies is 0."""
        self.shapes |= {name: list(size) for name, size in sizes.items() if name in self.shapes}
        self.rearranged: dict[str, str] = {}
        """For each tensor that a rewrite has added, the one whose values it has."""
        self.nodes = [new for node in graph.node for new in self._pooled(node)]
        if packs_images:
            self.nodes = [new for node in self.nodes for new in self._packed(node)]
        self.outputs = {output.name for output in graph.output}
        self.users: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.users[name].append(node)
        self.makers = {name: node for node in self.nodes for name in node.output}

    def serialised(
        self, nodes: list[NodeProto], constants: dict[str, np.ndarray], outputs: list[str] | None = None
    ) -> bytes:
        """With these nodes, and those of these constants that they use."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for field in ("node", "value_info"):
            model.graph.ClearField(field)
        model.graph.node.extend(nodes)
        used = {name for node in nodes for name in _inputs(node)} | self.outputs
        model.graph.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in constants.items() if name in used
        )
        if outputs is not None:
            model.graph.ClearField("output")
            model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
        return model.SerializeToString()

    def _pooled(self, node: NodeProto) -> list[NodeProto]:
        """A mean over a map has no integer kernel, and the same as a pooling has."""
        if node.op_type != "ReduceMean" or len(self.shapes.get(node.input[0], ())) != 4:
            return [node]
        axes = self.constants.get(node.input[-1], attributes(node).get("axes", ()))
        if sorted(axis % 4 for axis in axes) != [2, 3]:
            return [node]
        if attributes(node).get("keepdims", 1):
            return [helper.make_node("GlobalAveragePool", node.input[:1], node.output)]
        pooled = self._added(f"{node.output[0]}_pooled", node.output[0])
        return [
            helper.make_node("GlobalAveragePool", node.input[:1], [pooled]),
            helper.make_node("Flatten", [pooled], node.output),
        ]

    def _packed(self, node: NodeProto) -> list[NodeProto]:
        """A stride of 2 over an image is a stride of 1 over its 2×2 blocks, which have channels enough."""
        given, shape = attributes(node), self.shapes.get(node.input[0] if node.input else "", [])
        if (
            node.op_type != "Conv"
            or node.input[1] not in self.constants
            or len(shape) != 4
            or "pads" not in given
        ):
            return [node]
        is_plain = given.get("group", 1) == 1 and set(given.get("dilations", [1])) == {1}
        sides, weight = np.array(shape[2:]), self.constants[node.input[1]]
        if not (is_plain and given.get("strides") == [2, 2] and shape[1] < _PACKED_CHANNELS and sides.all()):
            return [node]
        kernel, (before, after) = np.array(weight.shape[2:]), np.reshape(given["pads"], (2, 2))
        lead, outputs = before % 2, (sides + before + after - kernel) // 2 + 1
        taps, start = (kernel + lead + 1) // 2, (before + lead) // 2
        if (sides % 2).any() or ((end := outputs - 1 + taps - sides // 2 - start) < 0).any():
            return [node]
        weight = np.pad(weight, [(0, 0), (0, 0), *zip(lead, 2 * taps - kernel - lead, strict=True)])
        blocks = weight.reshape(*weight.shape[:2], taps[0], 2, taps[1], 2).transpose(0, 3, 5, 1, 2, 4)
        packed, weights = self._added(f"{node.output[0]}_blocks", node.input[0]), f"{node.output[0]}_weight"
        self.constants[weights] = blocks.reshape(len(weight), -1, *taps)
        inputs, pads = [packed, weights, *node.input[2:]], [*start.tolist(), *end.tolist()]
        return [
            helper.make_node("SpaceToDepth", node.input[:1], [packed], blocksize=2),
            helper.make_node("Conv", inputs, node.output, node.name, kernel_shape=taps.tolist(), pads=pads),
        ]

    def _added(self, name: str, like: str) -> str:
        self.shapes[name], self.rearranged[name] = [], like
        return name


def attributes(node: NodeProto) -> dict:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _inputs(node: NodeProto) -> list[str]:
    """The branches of an `If` may use a name from outside them."""
    return [*node.input, *(name for x in node.attribute for inner in x.g.node for name in _inputs(inner))]


def _folded(file: bytes) -> onnx.ModelProto:
    """ONNX Runtime's basic level folds constants and batch norms, and leaves standard operators."""
    from onnxruntime import GraphOptimizationLevel

    with tempfile.TemporaryDirectory() as folder:
        path, level = Path(folder, "folded.onnx"), GraphOptimizationLevel.ORT_ENABLE_BASIC
        open_session(file, 1, graph_optimization_level=level, optimized_model_filepath=str(path))
        model = onnx.load_model(path)
    domains = {"", *(node.domain for node in model.graph.node)}
    opsets = [helper.make_opsetid(x.domain, x.version) for x in model.opset_import if x.domain in domains]
    model.ClearField("opset_import")
    model.opset_import.extend(opsets)
    return model
