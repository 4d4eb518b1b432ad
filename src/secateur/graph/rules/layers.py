"""Operators with weights, and products of tensors."""

from math import prod
from string import digits
from typing import Any

import numpy as np

from secateur.graph.linker import Linker
from secateur.graph.parts import Axes, Axis, Layer
from secateur.graph.rules.elementwise import aligned, unknown
from secateur.graph.tape import Op


def convolution(linker: Linker, op: Op) -> None:
    x, weight, result, groups = op["input"], op["weight"], op.outputs[0], op["groups"]
    transposed = "transpose" in op.name or bool(op["transposed"])
    shape, axes = linker.shape(weight), linker[x]
    dim = 1 - len(shape)
    macs = prod(linker.shape(x if transposed else result)) * prod(shape[1:])
    depthwise = groups > 1 and (shape[1] == 1 or (transposed and shape[0] == groups))
    if linker.is_live(weight):
        linker.spend(macs, [])
        return unknown(linker, op)
    linker.freeze([*axes[dim + 1 :], *linker[weight][2:]])
    inputs, filters = linker.units(x, dim), linker.units(weight, 0)
    if depthwise:
        per_group = linker.tie_across(filters.reshape(groups, -1), 0)
        linker.tie(inputs, filters if transposed else per_group)
        linker.freeze([linker[weight][1]])
        outputs = per_group.repeat(shape[1]) if transposed else filters
    else:
        columns = linker.units(weight, 1) if groups == 1 else _grouped_columns(linker, weight, groups)
        consumed, outputs = (filters, columns) if transposed else (columns, filters)
        linker.tie(inputs, consumed)
    linker.spend(macs, [*axes[:dim], *([filters] if depthwise else [inputs, outputs])])
    _add_layer(
        linker, x, weight, op["bias"], outputs, dim, groups=groups, transposed=transposed, depthwise=depthwise
    )
    return linker.emit([*axes[:dim], outputs if len(outputs) > 1 else None, *[None] * (-dim - 1)])


def _grouped_columns(linker: Linker, weight: int, groups: int) -> Axis:
    """Dimension 1 of a grouped weight means other channels in each group, so its axis has a row for each.

    No other rule reads such an axis. If other operators touch the weight, all groups keep the same columns.
    """
    linker.balance(linker.units(weight, 0).reshape(groups, -1))
    name = linker.route.tape.values[weight].name
    if not name or any(use["groups"] != groups for use in linker.uses[name]):
        return np.tile(linker.units(weight, 1), groups)
    stored, columns = linker.route.axes[weight], linker.shape(weight)[1]
    table = stored[1]
    if table is None or table.ndim == 1:
        table = stored[1] = np.stack([np.asarray(linker.fresh(columns)) for _ in range(groups)])
    linker.balance(table)
    return table.ravel()


def deformable(linker: Linker, op: Op) -> None:
    """Its patches lie wherever the offsets point, so it can be cut but not refitted."""
    x, weight = op["input"], op["weight"]
    macs = prod(linker.shape(op.outputs[0])) * prod(linker.shape(weight)[1:])
    if op["groups"] > 1 or linker.is_live(weight):
        linker.spend(macs, [])
        return unknown(linker, op)
    batch, inputs, *positions = linker[x]
    filters, columns, *kernel = linker[weight]
    linker.freeze([batch, *positions, *kernel, *linker[op["offset"]], *linker[op["mask"]]])
    linker.spend(macs, [linker.tie(inputs, columns), filters])
    if op["offset_groups"] > 1:
        linker.balance(linker.units(x, 1).reshape(op["offset_groups"], -1))
    _add_layer(linker, x, weight, op["bias"], linker.units(weight, 0), -3, direct=False)
    return linker.emit([None, filters, None, None])


def linear(linker: Linker, op: Op) -> None:
    if linker.is_live(op["weight"]) or len(linker.shape(op["weight"])) != 2:
        linker.spend(prod(linker.shape(op.outputs[0])) * linker.shape(op["input"])[-1], [])
        return unknown(linker, op)
    return _dense(linker, op["input"], op["weight"], op["bias"], transposed=False)


def _dense(linker: Linker, x: int, weight: int, bias: int | None, transposed: bool) -> None:
    axes, outputs = linker[x], linker.units(weight, int(transposed))
    linker.tie(axes[-1], linker[weight][not transposed])
    linker.spend(prod(linker.shape(x)) * len(outputs), [*axes, outputs])
    _add_layer(linker, x, weight, bias, outputs, -1, transposed=transposed)
    linker.emit([*axes[:-1], linker[weight][transposed]])


def _add_layer(
    linker: Linker, x: int, weight: int, bias: int | None, outputs: Axis, dim: int, **kind: Any
) -> None:
    tape = linker.route.tape
    if bias is not None:
        shape = linker.shape(linker.op.outputs[0])[dim:][:1]
        aligned(linker, shape, [([outputs], shape), (linker[bias], linker.shape(bias))])
    source = weight
    while not tape.values[source].name and source in tape.maker and tape.ops[tape.maker[source]].inputs:
        source = max(tape.ops[tape.maker[source]].inputs, key=lambda value: prod(linker.shape(value)))
    if not kind.get("depthwise"):
        linker.read(x, dim)
    if (name := tape.values[source].name) and linker.is_live(x):
        kind.setdefault("direct", source == weight)
        linker.route.layers.append(Layer(linker.index, name, linker.units(x, dim), outputs, dim, **kind))
        linker.produced.update(outputs.tolist())


def matmul(linker: Linker, op: Op) -> None:
    *added, left, right = op.inputs
    sizes, other = linker.shape(left), linker.shape(right)
    if len(other) == 2 and not linker.is_live(right) and all(len(linker.shape(v)) == 1 for v in added):
        return _dense(linker, left, right, added[0] if added else None, transposed=True)
    shape = linker.shape(op.outputs[0])
    if min(len(sizes), len(other)) < 2:
        linker.spend(prod(shape) * sizes[-1], [])
        return unknown(linker, op)
    a, b = linker[left], linker[right]
    axes = [*aligned(linker, shape[:-2], [(a[:-2], sizes[:-2]), (b[:-2], other[:-2])]), a[-2], b[-1]]
    linker.spend(prod(shape) * sizes[-1], [*axes, linker.tie(a[-1], b[-2])])
    linker.read(*((left, -1) if linker.is_live(left) else (right, -2)))
    return linker.emit(
        aligned(linker, shape, [(axes, shape), *((linker[v], linker.shape(v)) for v in added)])
    )


def einsum(linker: Linker, op: Op) -> None:
    given, arrow, wanted = op["equation"].replace(" ", "").partition("->")
    if not arrow:
        return unknown(linker, op)
    wanted = _spelt_out(wanted, len(linker.shape(op.outputs[0])))
    places: dict[str, list[tuple[int, int]]] = {}
    for value, letters in zip(op.inputs, given.split(","), strict=True):
        for dim, letter in enumerate(_spelt_out(letters, len(linker.shape(value)))):
            if linker.shape(value)[dim] != 1:
                places.setdefault(letter, []).append((value, dim))
    axes = {letter: linker.tie(*(linker[v][dim] for v, dim in found)) for letter, found in places.items()}
    summed = [letter for letter in places if letter not in wanted]
    for letter in summed:
        linker.read(*max(places[letter], key=lambda place: linker.is_live(place[0])))
    if summed and len(op.inputs) == 2:
        linker.spend(prod(linker.shape(v)[dim] for (v, dim), *_ in places.values()), list(axes.values()))
    return linker.emit([axes.get(letter) for letter in wanted])


def _spelt_out(letters: str, rank: int) -> str:
    """Digits for the dimensions that an ellipsis stands for, counted from the last."""
    return letters.replace("...", digits[: rank - len(letters) + 3][::-1])


def attention(linker: Linker, op: Op) -> None:
    (query, key, value), shape = (
        (linker[op[name]] for name in ("query", "key", "value")),
        linker.shape(op.outputs[0]),
    )
    scores = (*shape[:-1], linker.shape(op["key"])[-2])
    operands: list[tuple[Axes, Any]] = [
        ([*linker[v][:-2], None, None], (*linker.shape(v)[:-2], 1, 1)) for v in op.inputs
    ]
    heads = aligned(linker, scores, operands)[:-2]
    linker.freeze([query[-2], key[-2], value[-2], *(linker[op.inputs[3]][-2:] if len(op.inputs) > 3 else [])])
    width = linker.tie(query[-1], key[-1])
    if op["scale"] is None:
        linker.freeze([width], f"{op} takes its scale from their number")
    if op["enable_gqa"]:
        linker.freeze([*query[:-2], *key[:-2], *value[:-2]])
    linker.read(op["query"], -1)
    linker.spend(prod(scores) * linker.shape(op["query"])[-1], [*heads, width])
    linker.spend(prod(scores) * shape[-1], [*heads, value[-1]])
    linker.emit([*heads, None, value[-1]])


def recurrent(linker: Linker, op: Op) -> None:
    """Its widths stay, but a budget must still count it."""
    matrices = [shape for ref in op["params"] if len(shape := linker.shape(ref.value)) == 2]
    linker.spend(prod(linker.shape(op.inputs[0])[:-1]) * sum(map(prod, matrices)), [])
    unknown(linker, op)


def embedding(linker: Linker, op: Op) -> None:
    rows, columns = linker[op["weight"]]
    linker.freeze([rows])
    linker.emit([*linker[op["indices"]], columns])


def per_channel(linker: Linker, op: Op) -> None:
    x, *vectors = op.inputs
    axes = linker[x]
    if full := [linker[vector][0] for vector in vectors if prod(linker.shape(vector)) > 1]:
        axes[1] = linker.tie(axes[1], *full)
    linker.emit(axes)


def group_norm(linker: Linker, op: Op) -> None:
    per_channel(linker, op)
    linker.read(op["input"], 1)
    if op["num_groups"] > 1:
        linker.balance(linker.units(op["input"], 1).reshape(op["num_groups"], -1))


def layer_norm(linker: Linker, op: Op) -> None:
    shape = linker.shape(op["input"])
    linker.emit(aligned(linker, shape, [(linker[v], linker.shape(v)) for v in op.inputs]))
    for back in range(len(op["normalized_shape"])):
        linker.read(op["input"], -1 - back)
