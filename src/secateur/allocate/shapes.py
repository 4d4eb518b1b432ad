"""The sizes from which a layer's costs follow, as it is and as two halves."""

from dataclasses import dataclass
from math import prod

from secateur.graph import Graph, Group, Layer
from secateur.graph.parts import Axes, Term
from secateur.transforms.factors import kernel_of, matrix_shape


@dataclass(frozen=True, eq=False)
class LayerShape:
    """For one sample."""

    op: int
    axes: Axes
    """Those in proportion to which its weights and its MACs shrink."""
    weights: int
    macs: float
    maps: tuple[Term, Term]
    """The elements of its input and of its output."""
    is_spatial: bool
    is_depthwise: bool = False


def shapes_of(graph: Graph) -> dict[int, LayerShape]:
    """By operator."""
    tape, layers, shapes = graph.path.tape, {layer.op: layer for layer in graph.path.layers}, {}
    for term in (term for term in graph.path.macs if term.op in layers):
        op, macs = tape.ops[term.op], term.count / graph.batch_size
        weight = tape.values[op["weight"]].shape
        maps = elements(graph, op.inputs[0], term.op), elements(graph, op.outputs[0], term.op)
        kind = prod(weight[2:]) > 1, layers[term.op].depthwise
        shapes[term.op] = LayerShape(term.op, term.axes, prod(weight), macs, maps, *kind)
    return shapes


def halves_of(graph: Graph, layer: Layer, whole: LayerShape, ranks: Group) -> tuple[LayerShape, LayerShape]:
    """With all of `ranks` between them."""
    tape = graph.path.tape
    op = tape.ops[layer.op]
    weight, source, result = (tape.values[x].shape for x in (op["weight"], op.inputs[0], op.outputs[0]))
    (height, width), (rows, columns) = kernel_of(weight), matrix_shape(weight)
    positions = whole.macs / whole.weights
    between = positions * (source[-1] / result[-1] if width > 1 else 1)
    middle = Term(between * ranks.size, [ranks.units], layer.op)
    first = rows * ranks.size, rows * middle.count, (whole.maps[0], middle), height > 1
    second = columns * ranks.size, columns * ranks.size * positions, (middle, whole.maps[1]), width > 1
    return (
        LayerShape(layer.op, [layer.inputs, ranks.units], *first),
        LayerShape(layer.op, [ranks.units, layer.outputs], *second),
    )


def elements(graph: Graph, value: int, op: int) -> Term:
    count = prod(graph.path.tape.values[value].shape) / graph.batch_size
    return Term(count, graph.path.axes.get(value, []), op)
