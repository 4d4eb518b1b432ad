"""Operators that rearrange a tensor."""

from collections.abc import Iterator
from math import prod

import numpy as np
import torch

from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import Axes, Axis
from secateur.graph.rules.elementwise import unknown
from secateur.graph.tape import Op

# Stands for the size of an empty dimension, such as a detector's boxes, which has no factors to match.
_EMPTY = 7919


def reshape(builder: DependencyBuilder, op: Op) -> None:
    """Dimensions that merge repeat their units. When one splits, one part carries the units."""
    axes = builder[op.inputs[0]]
    before, after = ([size or _EMPTY for size in builder.shape(v)] for v in (op.inputs[0], op.outputs[0]))
    if prod(before) != prod(after):
        return unknown(builder, op)
    free = _inferred_dim(op, len(before))
    blocks = []
    for merged, split in _matching_dims(before, after):
        if (flat := _flattened(builder, [axes[d] for d in merged], [before[d] for d in merged])) is not None:
            units = flat.reshape([after[dim] for dim in split])
            blocks.append(
                (units, split, _likely_carriers(units, split.index(free) if free in split else None))
            )
    result: Axes = [None] * len(after)
    sized = op.name not in ("flatten", "squeeze", "unsqueeze")
    choices = tuple(tuple(split[dim] for dim in carriers) for _, split, carriers in blocks)
    guess = builder.guess(max(map(len, choices)), choices) if blocks and sized else 0
    for units, split, carriers in blocks:
        if guess is None:
            builder.hard_coded([units])
        else:
            carrier = carriers[min(guess, len(split) - 1)]
            result[split[carrier]] = axis = builder.tie_across(units, carrier)
            if sized and guess + 1 < len(split):
                builder.carried.append((op, axis))
    return builder.emit(_matched(builder, op, result))


def _inferred_dim(op: Op, rank: int) -> int | None:
    sizes = op["size"] or op["shape"] or op["sizes"] or []
    return sizes.index(-1) + (op["dim"] % rank if op["dim"] else 0) if -1 in sizes else None


def _matching_dims(before: list[int], after: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold the same elements."""
    left, right = ([dim for dim, size in enumerate(sizes) if size > 1] for sizes in (before, after))
    while left:
        merged, split = [left.pop(0)], [right.pop(0)]
        while excess := prod(before[dim] for dim in merged) - prod(after[dim] for dim in split):
            if excess > 0:
                split.append(right.pop(0))
            else:
                merged.append(left.pop(0))
        yield merged, split


def _flattened(builder: DependencyBuilder, axes: Axes, sizes: list[int]) -> Axis | None:
    """The unit of each element. Only one of the merged dimensions can stay prunable."""
    labelled = {dim: axis for dim, axis in enumerate(axes) if axis is not None}
    if not labelled:
        return None
    chosen = max(labelled, key=lambda dim: (builder.is_produced(labelled[dim]), sizes[dim]))
    builder.freeze(axis for dim, axis in labelled.items() if dim != chosen)
    return np.tile(labelled[chosen].repeat(prod(sizes[chosen + 1 :])), prod(sizes[:chosen]))


def _likely_carriers(units: np.ndarray, inferred: int | None) -> list[int]:
    def likelihood(dim: int) -> tuple[bool, bool, int, int]:
        table = np.moveaxis(units, dim, -1).reshape(-1, units.shape[dim])
        return bool((table == table[0]).all()), dim == inferred, units.shape[dim], dim

    return sorted(range(units.ndim), key=likelihood, reverse=True)


def _matched(builder: DependencyBuilder, op: Op, axes: Axes) -> Axes:
    """`view_as` and its like take their sizes from another tensor."""
    if op["other"] is None:
        return axes
    return [builder.tie(ours, theirs) for ours, theirs in zip(axes, builder[op["other"]], strict=True)]


def permute(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op.inputs[0]]
    builder.emit([axes[dim] for dim in permutation(op, len(axes))])


def permutation(op: Op, rank: int) -> list[int]:
    """The source of each dimension, read off a tensor whose sizes number its dimensions."""
    probe = torch.empty(tuple(range(2, rank + 2)), device="meta")
    return [size - 2 for size in op.func(**op.arguments | {"self": probe}).shape]


def expand(builder: DependencyBuilder, op: Op) -> None:
    axes, before, after = _with_leading_dims(builder, op)
    grown = [
        axis if old == new else builder.fresh(new) for axis, old, new in zip(axes, before, after, strict=True)
    ]
    builder.emit(_matched(builder, op, grown))


def repeat(builder: DependencyBuilder, op: Op) -> None:
    axes, before, after = _with_leading_dims(builder, op)
    builder.emit(
        [
            (builder.fresh(new) if old == 1 else None) if axis is None else np.tile(axis, new // old)
            for axis, old, new in zip(axes, before, after, strict=True)
        ]
    )


def repeat_each(builder: DependencyBuilder, op: Op) -> None:
    if op["dim"] is None or len(op.inputs) > 1:
        return unknown(builder, op)
    axes = builder[op["self"]]
    if (units := axes[op["dim"]]) is not None:
        axes[op["dim"]] = units.repeat(op["repeats"])
    return builder.emit(axes)


def _with_leading_dims(builder: DependencyBuilder, op: Op) -> tuple[Axes, tuple[int, ...], tuple[int, ...]]:
    before, after = builder.shape(op.inputs[0]), builder.shape(op.outputs[0])
    added = len(after) - len(before)
    return [*[None] * added, *builder[op.inputs[0]]], (1,) * added + before, after


def pixel_shuffle(builder: DependencyBuilder, op: Op) -> None:
    units = builder.units(op.inputs[0], -3).reshape(-1, op["upscale_factor"] ** 2)
    _emit_channels(builder, op, builder.tie_across(units, 0))


def pixel_unshuffle(builder: DependencyBuilder, op: Op) -> None:
    _emit_channels(builder, op, builder.units(op.inputs[0], -3).repeat(op["downscale_factor"] ** 2))


def patches(builder: DependencyBuilder, op: Op) -> None:
    _emit_channels(builder, op, builder.units(op.inputs[0], -3).repeat(prod(op["kernel_size"])), positions=1)


def unpatched(builder: DependencyBuilder, op: Op) -> None:
    units = builder.units(op.inputs[0], -2).reshape(-1, prod(op["kernel_size"]))
    _emit_channels(builder, op, builder.tie_across(units, 0), dim=-2)


def _emit_channels(
    builder: DependencyBuilder, op: Op, channels: Axis, positions: int = 2, dim: int = -3
) -> None:
    axes = builder[op.inputs[0]]
    builder.freeze(axes[dim + 1 :])
    builder.emit([*axes[:dim], channels if len(channels) > 1 else None, *[None] * positions])
    if len(channels) == 1:
        builder.freeze([channels])


def channel_shuffle(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op.inputs[0]]
    units = builder.units(op.inputs[0], 1).reshape(op["groups"], -1)
    axes[1] = builder.tie_across(units, 1).repeat(op["groups"])
    builder.emit(axes)


def windows(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op.inputs[0]]
    builder.freeze([axes[op["dimension"]]])
    axes[op["dimension"]] = None
    builder.emit([*axes, None])


def complex_parts(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op.inputs[0]]
    if op.name == "view_as_real":
        return builder.emit([*axes, None])
    builder.freeze(axes[-1:])
    return builder.emit(axes[:-1])
