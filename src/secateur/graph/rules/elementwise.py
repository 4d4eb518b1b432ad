"""Operators that leave each channel where it is."""

from collections.abc import Sequence

import numpy as np

from secateur.graph.linker import Linker
from secateur.graph.parts import Axes
from secateur.graph.tape import Op


def unknown(linker: Linker, op: Op) -> None:
    for value in op.inputs:
        linker.freeze(linker[value], f"there is no rule for {op}")


def ignore(linker: Linker, op: Op) -> None:
    pass


def broadcast(linker: Linker, op: Op) -> None:
    if op.name == "where" and len(op.arguments) == 1:
        return unknown(linker, op)
    shape = linker.shape(op.outputs[0])
    return linker.emit(aligned(linker, shape, [(linker[v], linker.shape(v)) for v in op.inputs]))


def aligned(linker: Linker, shape: Sequence[int], operands: list[tuple[Axes, Sequence[int]]]) -> Axes:
    """Tie operands from their last dimension backwards, as broadcasting pairs them."""
    result: Axes = []
    for dim in range(-len(shape), 0):
        full = [axes[dim] for axes, sizes in operands if -dim <= len(sizes) and sizes[dim] == shape[dim] > 1]
        result.append(linker.tie(*full) if full else None)
    return result


def like_first(linker: Linker, op: Op) -> None:
    linker.emit(linker[op.inputs[0]])


def factory(linker: Linker, op: Op) -> None:
    """A new tensor's sizes are taken to follow whatever it is later combined with."""
    linker.emit([linker.fresh(size) for size in linker.shape(op.outputs[0])])


def reduction(linker: Linker, op: Op) -> None:
    if len(op.inputs) == 2:  # max(a, b)
        return broadcast(linker, op)
    axes = linker[op.inputs[0]]
    reduced = _dims(op["dim"], len(axes))
    if len(op.outputs) == 2 and op.name in ("max", "min") and linker.route.tape.is_used(op.outputs[1]):
        linker.freeze(axes[dim] for dim in reduced)  # the indices would mean other channels
    for dim in reduced:
        linker.read(op.inputs[0], dim)
    return linker.emit(_without(axes, reduced, op["keepdim"]))


def summary(linker: Linker, op: Op) -> None:
    """A reduction that a lost channel would upset, however small it was."""
    axes = linker[op.inputs[0]]
    reduced = _dims(op["dim"], len(axes))
    linker.freeze(axes[dim] for dim in reduced)
    linker.emit(_without(axes, reduced, op["keepdim"]))


def similarity(linker: Linker, op: Op) -> None:
    shapes = [linker.shape(value) for value in op.inputs]
    shape = np.broadcast_shapes(*shapes)
    axes = aligned(linker, shape, [(linker[v], linker.shape(v)) for v in op.inputs])
    dim = op["dim"] % len(shape)
    for value, own in zip(op.inputs, shapes, strict=True):
        if len(shape) - dim <= len(own):
            linker.read(value, dim - len(shape))
    linker.emit(_without(axes, [dim], False))


def _without(axes: Axes, dims: list[int], keepdim: bool) -> Axes:
    return [None if dim in dims else axis for dim, axis in enumerate(axes) if keepdim or dim not in dims]


def along(linker: Linker, op: Op) -> None:
    _only_others_pass(linker, op, _dims(op["dims"] or op["dim"], len(linker[op.inputs[0]])))


def spatial(linker: Linker, op: Op) -> None:
    count, rank = int(next(filter(str.isdigit, op.name))), len(linker[op.inputs[0]])
    for indices in op.inputs[1:]:
        linker.tie(linker[op.inputs[0]][-count - 1], linker[indices][-count - 1])
    _only_others_pass(linker, op, range(rank - count, rank))


def resample(linker: Linker, op: Op) -> None:
    linker.freeze(linker[op.inputs[1]])
    _only_others_pass(linker, op, [0, *range(2, len(linker[op.inputs[0]]))])


def _only_others_pass(linker: Linker, op: Op, dims: Sequence[int]) -> None:
    axes = linker[op.inputs[0]]
    linker.freeze(axes[dim] for dim in dims)
    linker.emit([None if dim in dims else axis for dim, axis in enumerate(axes)])


def _dims(given: int | list[int] | None, rank: int) -> list[int]:
    dims = [given] if isinstance(given, int) else given or range(rank)
    return [dim % rank for dim in dims] if rank else []
