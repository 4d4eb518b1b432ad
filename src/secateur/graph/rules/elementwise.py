"""Operators that leave each channel where it is."""

from collections.abc import Sequence

import numpy as np

from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import Axes
from secateur.graph.tape import Op


def unknown(builder: DependencyBuilder, op: Op) -> None:
    for value in op.inputs:
        builder.freeze(builder[value], f"there is no rule for {op}")


def ignore(builder: DependencyBuilder, op: Op) -> None:
    pass


def broadcast(builder: DependencyBuilder, op: Op) -> None:
    if op.name == "where" and len(op.arguments) == 1:
        return unknown(builder, op)
    shape = builder.shape(op.outputs[0])
    return builder.emit(aligned(builder, shape, [(builder[v], builder.shape(v)) for v in op.inputs]))


def aligned(
    builder: DependencyBuilder, shape: Sequence[int], operands: list[tuple[Axes, Sequence[int]]]
) -> Axes:
    """Tie operands from their last dimension backwards, as broadcasting pairs them."""
    result: Axes = []
    for dim in range(-len(shape), 0):
        full = [axes[dim] for axes, sizes in operands if -dim <= len(sizes) and sizes[dim] == shape[dim] > 1]
        result.append(builder.tie(*full) if full else None)
    return result


def like_first(builder: DependencyBuilder, op: Op) -> None:
    builder.emit(builder[op.inputs[0]])


def factory(builder: DependencyBuilder, op: Op) -> None:
    """A new tensor's sizes are taken to follow whatever it is later combined with."""
    builder.emit([builder.fresh(size) for size in builder.shape(op.outputs[0])])


def reduction(builder: DependencyBuilder, op: Op) -> None:
    if len(op.inputs) == 2:  # max(a, b)
        return broadcast(builder, op)
    axes = builder[op.inputs[0]]
    reduced = _dims(op["dim"], len(axes))
    if len(op.outputs) == 2 and op.name in ("max", "min") and builder.path.tape.is_used(op.outputs[1]):
        builder.freeze(axes[dim] for dim in reduced)  # the indices would mean other channels
    for dim in reduced:
        builder.read(op.inputs[0], dim)
    return builder.emit(_without(axes, reduced, op["keepdim"]))


def summary(builder: DependencyBuilder, op: Op) -> None:
    """A reduction that a lost channel would upset, however small it was."""
    axes = builder[op.inputs[0]]
    reduced = _dims(op["dim"], len(axes))
    builder.freeze(axes[dim] for dim in reduced)
    builder.emit(_without(axes, reduced, op["keepdim"]))


def similarity(builder: DependencyBuilder, op: Op) -> None:
    shapes = [builder.shape(value) for value in op.inputs]
    shape = np.broadcast_shapes(*shapes)
    axes = aligned(builder, shape, [(builder[v], builder.shape(v)) for v in op.inputs])
    dim = op["dim"] % len(shape)
    for value, own in zip(op.inputs, shapes, strict=True):
        if len(shape) - dim <= len(own):
            builder.read(value, dim - len(shape))
    builder.emit(_without(axes, [dim], False))


def _without(axes: Axes, dims: list[int], keepdim: bool) -> Axes:
    return [None if dim in dims else axis for dim, axis in enumerate(axes) if keepdim or dim not in dims]


def along(builder: DependencyBuilder, op: Op) -> None:
    _only_others_pass(builder, op, _dims(op["dims"] or op["dim"], len(builder[op.inputs[0]])))


def spatial(builder: DependencyBuilder, op: Op) -> None:
    count, rank = int(next(filter(str.isdigit, op.name))), len(builder[op.inputs[0]])
    for indices in op.inputs[1:]:
        builder.tie(builder[op.inputs[0]][-count - 1], builder[indices][-count - 1])
    _only_others_pass(builder, op, range(rank - count, rank))


def resample(builder: DependencyBuilder, op: Op) -> None:
    builder.freeze(builder[op.inputs[1]])
    _only_others_pass(builder, op, [0, *range(2, len(builder[op.inputs[0]]))])


def _only_others_pass(builder: DependencyBuilder, op: Op, dims: Sequence[int]) -> None:
    axes = builder[op.inputs[0]]
    builder.freeze(axes[dim] for dim in dims)
    builder.emit([None if dim in dims else axis for dim, axis in enumerate(axes)])


def _dims(given: int | list[int] | None, rank: int) -> list[int]:
    dims = [given] if isinstance(given, int) else given or range(rank)
    return [dim % rank for dim in dims] if rank else []
