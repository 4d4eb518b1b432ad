"""Fuse each layer with the operators after it, as far as it still has a linear say in their result."""

from collections import Counter
from dataclasses import dataclass
from math import prod

from secateur.graph import ExecutionPath, Layer, Op, Tape
from secateur.graph.rules import RULES
from secateur.graph.rules.shapes import permutation, permute

_RECTIFIERS = {"relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}


@dataclass(frozen=True)
class FusedLayer:
    layer: Layer
    tail: list[int]
    """The operators after the layer that only scale each channel, shift it, or add a shortcut to it."""
    dim: int
    """The channels' dimension after them."""
    activation: int | None

    @property
    def ops(self) -> list[int]:
        return [self.layer.op, *self.tail]


def find_fused_layers(path: ExecutionPath) -> tuple[list[FusedLayer], list[int]]:
    """The layers that can be refitted, and an order of the tape in which the operators of each are adjacent.

    That order puts a shortcut before the layer that is added to it, so the layer can correct its error.
    """
    tape, uses = path.tape, Counter(layer.weight for layer in path.layers)
    layers = [x for x in path.layers if x.direct and not x.transposed and uses[x.weight] == 1]
    layers = [x for x in layers if tape.sole_user(tape.ops[x.op]["weight"]) == x.op]
    fused_layers, claimed = [], set[int]()
    # Where two layers are added together, the one with more weights does the correcting.
    for layer in sorted(layers, key=lambda x: -prod(tape.values[tape.ops[x.op]["weight"]].shape)):
        fused_layers.append(_fused(tape, layer, claimed))
        claimed.update(fused_layers[-1].tail)
    delayed = {op: fused.ops[-1] for fused in fused_layers for op in fused.ops}
    order = sorted(range(len(tape.ops)), key=lambda op: (delayed.get(op, op), op))
    return sorted(fused_layers, key=lambda fused: fused.ops[-1]), order


def _fused(tape: Tape, layer: Layer, claimed: set[int]) -> FusedLayer:
    source, value = tape.ops[layer.op].inputs[0], tape.ops[layer.op].outputs[0]
    overwritten = [i for i in tape.users[source] if i > layer.op and tape.ops[i].func._schema.is_mutable]
    tail, dim = list[int](), len(tape.values[value].shape) + layer.dim
    while (index := tape.sole_user(value)) is not None:
        op = tape.ops[index]
        moved = _channels_after(tape, op, value, dim)
        too_late = any(i < index and tape.ops[i].inputs[0] == source for i in overwritten)
        if moved is None or index in claimed or too_late:
            return FusedLayer(layer, tail, dim, index if op.name in _RECTIFIERS else None)
        tail.append(index)
        value, dim = op.outputs[0], moved
    return FusedLayer(layer, tail, dim, None)


def _channels_after(tape: Tape, op: Op, value: int, dim: int) -> int | None:
    """The channels' dimension in the result, if `op` has the same slope at every position of a channel."""
    shape = tape.values[value].shape
    if RULES.get(op.name) is permute:
        sources = permutation(op, len(shape))
        others = [source for source in sources if source != dim]
        return sources.index(dim) if others == sorted(others) else None
    if len(op.outputs) != 1 or tape.values[op.outputs[0]].shape != shape:
        return None
    if op.name == "batch_norm":
        return dim if dim == 1 and not op["training"] else None
    if op.name == "mul":
        factors = [tape.values[other] for other in op.inputs if other != value]
        sizes = [(d, n) for x in factors for d, n in enumerate(x.shape, len(shape) - len(x.shape))]
        return dim if not any(x.live for x in factors) and all(n == 1 or d == dim for d, n in sizes) else None
    return dim if op.name in ("add", "sub") else None
