"""Operators that join tensors, or take parts of them."""

import numpy as np

from secateur.graph.linker import Linker
from secateur.graph.parts import FIXED, Axes, Axis
from secateur.graph.rules.elementwise import aligned, unknown
from secateur.graph.tape import Op

# How `forward` may have come by the bounds of a split or a slice, the least restrictive first.
_BOUNDS = ("the parts' own widths", "fractions", "from the start", "from the end")


def concatenate(linker: Linker, op: Op) -> None:
    rank = len(linker.shape(op.outputs[0]))
    joined = op["dim"] % rank
    parts = [value for value in op.inputs if len(linker.shape(value)) == rank]  # cat skips an empty vector
    axes = [None if dim == joined else linker.tie(*(linker[v][dim] for v in parts)) for dim in range(rank)]
    if any(linker[value][joined] is not None for value in parts):
        axes[joined] = np.concatenate([linker.units(value, joined) for value in parts])
    linker.emit(axes)


def stack(linker: Linker, op: Op) -> None:
    axes = [linker.tie(*same) for same in zip(*(linker[value] for value in op.inputs), strict=True)]
    axes.insert(op["dim"] % (len(axes) + 1), None)
    linker.emit(axes)


def split(linker: Linker, op: Op) -> None:
    axes, dim = linker[op.inputs[0]], op["dim"]
    if (units := axes[dim]) is None:
        return linker.emit(axes)
    parts = np.split(units, np.cumsum([linker.shape(value)[dim] for value in op.outputs[:-1]], dtype=int))
    listed = op["split_sizes"] or op["indices"] or isinstance(op["split_size"], list)
    _guess_bounds(linker, parts, _BOUNDS if listed else ("fractions",))
    return linker.emit(*(_with(linker, axes, dim, part) for part in parts))


def gate(linker: Linker, op: Op) -> None:
    axes, dim = linker[op.inputs[0]], op["dim"]
    units = linker.tie_across(linker.units(op.inputs[0], dim).reshape(2, -1), 1)
    linker.emit(_with(linker, axes, dim, units))


def take_listed(linker: Linker, op: Op) -> None:
    axes = linker[op["self"]]
    linker.freeze([axes[op["dim"]], *linker[op["index"]]])
    axes[op["dim"]] = None
    linker.emit(axes)


def take_each(linker: Linker, op: Op) -> None:
    source, index, axes = op["self"], op["index"], []
    for dim, pair in enumerate(zip(linker[source], linker[index], strict=True)):
        follows = (
            dim != op["dim"] % len(linker[source]) and linker.shape(source)[dim] == linker.shape(index)[dim]
        )
        if not follows:
            linker.freeze(pair)
        axes.append(linker.tie(*pair) if follows else None)
    linker.emit(axes)


def take_range(linker: Linker, op: Op) -> None:
    axes, dim = linker[op.inputs[0]], op["dim"]
    if (units := axes[dim]) is None:
        return linker.emit(axes)
    taken = taken_range(op, len(units))
    before, inside, after = np.split(units, [taken.start, max(taken.start, taken.stop)])
    _guess_bounds(linker, [before, inside, after], _BOUNDS if taken.step == 1 else ())
    return linker.emit(_with(linker, axes, dim, inside[:: taken.step]))


def _guess_bounds(linker: Linker, parts: list[Axis], readings: tuple[str, ...]) -> None:
    parts = [part for part in parts if len(part)]
    guess = linker.guess(len(readings))
    match None if guess is None else readings[guess]:
        case "fractions":
            linker.balance(parts)
        case "from the start":
            linker.hard_coded(parts[:-1])
        case "from the end":
            linker.hard_coded(parts[1:])
        case None:
            linker.hard_coded(parts)


def taken_range(op: Op, size: int) -> range:
    if op.name == "narrow":
        return range(size)[op["start"] :][: op["length"]]
    return range(size)[op["start"] : op["end"] : op["step"]]


def _with(linker: Linker, axes: Axes, dim: int, units: Axis) -> Axes:
    changed = list(axes)
    changed[dim] = units if len(units) > 1 else None
    if len(units) == 1:
        linker.freeze([units])
    return changed


def take_one(linker: Linker, op: Op) -> None:
    axes = linker[op.inputs[0]]
    linker.freeze([axes.pop(op["dim"])])
    linker.emit(axes)


def take_many(linker: Linker, op: Op) -> None:
    if (ends := _unindexed(linker, op)) is not None:
        leading, trailing = ends
        middle = len(linker.shape(op.outputs[0])) - len(leading) - len(trailing)
        linker.emit([*leading, *[None] * middle, *trailing])


def put_many(linker: Linker, op: Op) -> None:
    if (ends := _unindexed(linker, op)) is None:
        return
    leading, trailing = ends
    values, tail = op["values"], len(trailing)
    sizes = linker.shape(op["self"])[len(linker[op["self"]]) - tail :]
    aligned(linker, sizes, [(trailing, sizes), (linker[values], linker.shape(values))])
    if len(linker[values]) > tail:
        linker.freeze([*leading, *linker[values][: len(linker[values]) - tail]])
    linker.emit(linker[op["self"]])


def _unindexed(linker: Linker, op: Op) -> tuple[Axes, Axes] | None:
    """Freeze the indexed dimensions, and give the axes before and after them."""
    axes, indices = linker[op["self"]], op["indices"]
    places = [place for place, index in enumerate(indices) if index is not None]
    if places[-1] - places[0] >= len(places):  # scattered indices move their dimensions to the front
        unknown(linker, op)
        return None
    values = [linker.route.tape.values[indices[place].value] for place in places]
    stop = places[0] + sum(len(value.shape) if value.is_mask else 1 for value in values)
    linker.freeze([*axes[places[0] : stop], *(axis for p in places for axis in linker[indices[p].value])])
    return axes[: places[0]], axes[stop:]


def pad(linker: Linker, op: Op) -> None:
    axes, amounts = linker[op.inputs[0]], op["pad"]
    for back, sides in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if (units := axes[-back]) is None or not any(sides):
            continue
        if op["mode"] in (None, "constant") and min(sides) >= 0 and linker.guess(1) is not None:
            axes[-back] = np.pad(units, sides, constant_values=FIXED)
        else:
            linker.freeze([units])
            axes[-back] = None
    linker.emit(axes)
