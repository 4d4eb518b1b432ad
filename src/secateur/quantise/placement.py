"""Which of a graph's nodes run in integers, and so which of its tensors are quantised."""

from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import NodeProto

from secateur.quantise.float_graph import FloatGraph, attributes

_ARITHMETIC = {"Add", "Mul", "Concat", "GlobalAveragePool", "AveragePool"}
_MOVES = {"MaxPool", "Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
GATES = {"Sigmoid", "HardSigmoid"}
"""Their results need no calibration."""
_CLAMPS = {"Relu", "Clip"}


@dataclass
class Placement:
    nodes: set[str] = field(default_factory=set)
    """Each integer node, by its first output."""
    tensors: dict[str, str] = field(default_factory=dict)
    """Each quantised tensor, and the one whose range it has: itself, unless its values only moved."""
    results: set[str] = field(default_factory=set)
    """Those that an integer node gives, so that they never exist in float."""


def place(graph: FloatGraph, floats: Collection[str] = ()) -> Placement:
    """Every layer that touches none of `floats`, and going backwards, what feeds one in integers."""
    found, moved = Placement(), dict(graph.rearranged)
    for node in reversed(graph.nodes):
        inputs, result = activations(node), _after_clamp(graph, node)
        is_wanted = result in found.tensors
        if is_layer(graph, node):
            # Only a matrix product has a kernel that gives floats.
            is_wanted = is_wanted or node.op_type == "Conv"
        elif not (is_wanted and node.op_type in _ARITHMETIC | _MOVES | GATES and len(node.output) == 1):
            continue
        tensors = [*inputs, *[result] * is_wanted]
        if all(name in graph.shapes and graph.rearranged.get(name, name) not in floats for name in tensors):
            found.nodes.add(node.output[0])
            found.tensors |= dict.fromkeys(tensors, "")
            found.results.update([result] * is_wanted)
            if node.op_type in _MOVES and result == node.output[0] and inputs[0] not in moved:
                moved[result] = inputs[0]
    for name in found.tensors:
        found.tensors[name] = name
        while found.tensors[name] in moved:
            found.tensors[name] = moved[found.tensors[name]]
    return found


def is_layer(graph: FloatGraph, node: NodeProto) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or not all(
        x in graph.constants for x in node.input[1:]
    ):
        return False
    given, (weight, *bias) = attributes(node), (graph.constants[name] for name in node.input[1:])
    is_plain = not given.get("transA") and given.get("alpha", 1) == given.get("beta", 1) == 1
    fits = all(x.shape == (weight.shape[output_axis(node)],) for x in bias)
    return is_plain and fits and (node.op_type == "Conv" or weight.ndim == 2)


def output_axis(layer: NodeProto) -> int:
    """Of its weights."""
    return 0 if layer.op_type == "Conv" or attributes(layer).get("transB") else 1


def activations(node: NodeProto) -> list[str]:
    """The inputs that an integer form of the node takes quantised."""
    return list(node.input if node.op_type in _ARITHMETIC else node.input[:1])


def _after_clamp(graph: FloatGraph, node: NodeProto) -> str:
    """A range that starts at zero does a ReLU's work."""
    name = node.output[0]
    users = graph.users[name]
    is_clamped = len(users) == 1 and users[0].op_type in _CLAMPS and name not in graph.outputs
    return users[0].output[0] if is_clamped and node.op_type not in _MOVES | GATES else name
