"""Operators that join tensors, or take parts of them."""

import numpy as np

from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import FIXED, Axes, Axis
from secateur.graph.rules.elementwise import aligned, unknown
from secateur.graph.tape import Op

# How `forward` may have come by the bounds of a split or a slice, the least restrictive first.
_BOUNDS = ("the parts' own widths", "fractions", "from the start", "from the end")


def concatenate(builder: DependencyBuilder, op: Op) -> None:
    rank = len(builder.shape(op.outputs[0]))
    joined = op["dim"] % rank
    parts = [value for value in op.inputs if len(builder.shape(value)) == rank]  # cat skips an empty vector
    axes = [None if dim == joined else builder.tie(*(builder[v][dim] for v in parts)) for dim in range(rank)]
    if any(builder[value][joined] is not None for value in parts):
        axes[joined] = np.concatenate([builder.units(value, joined) for value in parts])
    builder.emit(axes)


def stack(builder: DependencyBuilder, op: Op) -> None:
    axes = [builder.tie(*same) for same in zip(*(builder[value] for value in op.inputs), strict=True)]
    axes.insert(op["dim"] % (len(axes) + 1), None)
    builder.emit(axes)


def split(builder: DependencyBuilder, op: Op) -> None:
    axes, dim = builder[op.inputs[0]], op["dim"]
    if (units := axes[dim]) is None:
        return builder.emit(axes)
    parts = np.split(units, np.cumsum([builder.shape(value)[dim] for value in op.outputs[:-1]], dtype=int))
    listed = op["split_sizes"] or op["indices"] or isinstance(op["split_size"], list)
    _guess_bounds(builder, parts, _BOUNDS if listed else ("fractions",))
    return builder.emit(*(_with(builder, axes, dim, part) for part in parts))


def gate(builder: DependencyBuilder, op: Op) -> None:
    axes, dim = builder[op.inputs[0]], op["dim"]
    units = builder.tie_across(builder.units(op.inputs[0], dim).reshape(2, -1), 1)
    builder.emit(_with(builder, axes, dim, units))


def take_listed(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op["self"]]
    builder.freeze([axes[op["dim"]], *builder[op["index"]]])
    axes[op["dim"]] = None
    builder.emit(axes)


def take_each(builder: DependencyBuilder, op: Op) -> None:
    source, index, axes = op["self"], op["index"], []
    for dim, pair in enumerate(zip(builder[source], builder[index], strict=True)):
        follows = (
            dim != op["dim"] % len(builder[source])
            and builder.shape(source)[dim] == builder.shape(index)[dim]
        )
        if not follows:
            builder.freeze(pair)
        axes.append(builder.tie(*pair) if follows else None)
    builder.emit(axes)


def take_range(builder: DependencyBuilder, op: Op) -> None:
    axes, dim = builder[op.inputs[0]], op["dim"]
    if (units := axes[dim]) is None:
        return builder.emit(axes)
    taken = taken_range(op, len(units))
    before, inside, after = np.split(units, [taken.start, max(taken.start, taken.stop)])
    _guess_bounds(builder, [before, inside, after], _BOUNDS if taken.step == 1 else ())
    return builder.emit(_with(builder, axes, dim, inside[:: taken.step]))


def _guess_bounds(builder: DependencyBuilder, parts: list[Axis], readings: tuple[str, ...]) -> None:
    parts = [part for part in parts if len(part)]
    guess = builder.guess(len(readings))
    match None if guess is None else readings[guess]:
        case "fractions":
            builder.balance(parts)
        case "from the start":
            builder.hard_coded(parts[:-1])
        case "from the end":
            builder.hard_coded(parts[1:])
        case None:
            builder.hard_coded(parts)


def taken_range(op: Op, size: int) -> range:
    if op.name == "narrow":
        return range(size)[op["start"] :][: op["length"]]
    return range(size)[op["start"] : op["end"] : op["step"]]


def _with(builder: DependencyBuilder, axes: Axes, dim: int, units: Axis) -> Axes:
    changed = list(axes)
    changed[dim] = units if len(units) > 1 else None
    if len(units) == 1:
        builder.freeze([units])
    return changed


def take_one(builder: DependencyBuilder, op: Op) -> None:
    axes = builder[op.inputs[0]]
    builder.freeze([axes.pop(op["dim"])])
    builder.emit(axes)


def take_many(builder: DependencyBuilder, op: Op) -> None:
    if (ends := _unindexed(builder, op)) is not None:
        leading, trailing = ends
        middle = len(builder.shape(op.outputs[0])) - len(leading) - len(trailing)
        builder.emit([*leading, *[None] * middle, *trailing])


def put_many(builder: DependencyBuilder, op: Op) -> None:
    if (ends := _unindexed(builder, op)) is None:
        return
    leading, trailing = ends
    values, tail = op["values"], len(trailing)
    sizes = builder.shape(op["self"])[len(builder[op["self"]]) - tail :]
    aligned(builder, sizes, [(trailing, sizes), (builder[values], builder.shape(values))])
    if len(builder[values]) > tail:
        builder.freeze([*leading, *builder[values][: len(builder[values]) - tail]])
    builder.emit(builder[op["self"]])


def _unindexed(builder: DependencyBuilder, op: Op) -> tuple[Axes, Axes] | None:
    """Freeze the indexed dimensions, and give the axes before and after them."""
    axes, indices = builder[op["self"]], op["indices"]
    places = [place for place, index in enumerate(indices) if index is not None]
    if places[-1] - places[0] >= len(places):  # scattered indices move their dimensions to the front
        unknown(builder, op)
        return None
    values = [builder.path.tape.values[indices[place].value] for place in places]
    stop = places[0] + sum(len(value.shape) if value.is_mask else 1 for value in values)
    builder.freeze([*axes[places[0] : stop], *(axis for p in places for axis in builder[indices[p].value])])
    return axes[: places[0]], axes[stop:]


def pad(builder: DependencyBuilder, op: Op) -> None:
    axes, amounts = builder[op.inputs[0]], op["pad"]
    for back, sides in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if (units := axes[-back]) is None or not any(sides):
            continue
        if op["mode"] in (None, "constant") and min(sides) >= 0 and builder.guess(1) is not None:
            axes[-back] = np.pad(units, sides, constant_values=FIXED)
        else:
            builder.freeze([units])
            axes[-back] = None
    builder.emit(axes)
