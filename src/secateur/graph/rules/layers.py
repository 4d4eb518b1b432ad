"""Operators with weights, and products of tensors."""

from math import prod
from string import digits
from typing import Any

import numpy as np

from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import Axes, Axis, Layer
from secateur.graph.rules.elementwise import aligned, unknown
from secateur.graph.tape import Op


def convolution(builder: DependencyBuilder, op: Op) -> None:
    x, weight, result, groups = op["input"], op["weight"], op.outputs[0], op["groups"]
    transposed = "transpose" in op.name or bool(op["transposed"])
    shape, axes = builder.shape(weight), builder[x]
    dim = 1 - len(shape)
    macs = prod(builder.shape(x if transposed else result)) * prod(shape[1:])
    depthwise = groups > 1 and (shape[1] == 1 or (transposed and shape[0] == groups))
    if builder.is_live(weight):
        builder.count_macs(macs, [])
        return unknown(builder, op)
    builder.freeze([*axes[dim + 1 :], *builder[weight][2:]])
    inputs, filters = builder.units(x, dim), builder.units(weight, 0)
    if depthwise:
        per_group = builder.tie_across(filters.reshape(groups, -1), 0)
        builder.tie(inputs, filters if transposed else per_group)
        builder.freeze([builder[weight][1]])
        outputs = per_group.repeat(shape[1]) if transposed else filters
    else:
        columns = builder.units(weight, 1) if groups == 1 else _grouped_columns(builder, weight, groups)
        consumed, outputs = (filters, columns) if transposed else (columns, filters)
        builder.tie(inputs, consumed)
    builder.count_macs(macs, [*axes[:dim], *([filters] if depthwise else [inputs, outputs])])
    _add_layer(
        builder,
        x,
        weight,
        op["bias"],
        outputs,
        dim,
        groups=groups,
        transposed=transposed,
        depthwise=depthwise,
    )
    return builder.emit([*axes[:dim], outputs if len(outputs) > 1 else None, *[None] * (-dim - 1)])


def _grouped_columns(builder: DependencyBuilder, weight: int, groups: int) -> Axis:
    """Dimension 1 of a grouped weight means other channels in each group, so its axis has a row for each.

    No other rule reads such an axis. If other operators touch the weight, all groups keep the same columns.
    """
    builder.balance(builder.units(weight, 0).reshape(groups, -1))
    name = builder.path.tape.values[weight].name
    if not name or any(use["groups"] != groups for use in builder.uses[name]):
        return np.tile(builder.units(weight, 1), groups)
    stored, columns = builder.path.axes[weight], builder.shape(weight)[1]
    table = stored[1]
    if table is None or table.ndim == 1:
        table = stored[1] = np.stack([np.asarray(builder.fresh(columns)) for _ in range(groups)])
    builder.balance(table)
    return table.ravel()


def deformable(builder: DependencyBuilder, op: Op) -> None:
    """Its patches lie wherever the offsets point, so it can be cut but not refitted."""
    x, weight = op["input"], op["weight"]
    macs = prod(builder.shape(op.outputs[0])) * prod(builder.shape(weight)[1:])
    if op["groups"] > 1 or builder.is_live(weight):
        builder.count_macs(macs, [])
        return unknown(builder, op)
    batch, inputs, *positions = builder[x]
    filters, columns, *kernel = builder[weight]
    builder.freeze([batch, *positions, *kernel, *builder[op["offset"]], *builder[op["mask"]]])
    builder.count_macs(macs, [builder.tie(inputs, columns), filters])
    if op["offset_groups"] > 1:
        builder.balance(builder.units(x, 1).reshape(op["offset_groups"], -1))
    _add_layer(builder, x, weight, op["bias"], builder.units(weight, 0), -3, direct=False)
    return builder.emit([None, filters, None, None])


def linear(builder: DependencyBuilder, op: Op) -> None:
    if builder.is_live(op["weight"]) or len(builder.shape(op["weight"])) != 2:
        builder.count_macs(prod(builder.shape(op.outputs[0])) * builder.shape(op["input"])[-1], [])
        return unknown(builder, op)
    return _dense(builder, op["input"], op["weight"], op["bias"], transposed=False)


def _dense(builder: DependencyBuilder, x: int, weight: int, bias: int | None, transposed: bool) -> None:
    axes, outputs = builder[x], builder.units(weight, int(transposed))
    builder.tie(axes[-1], builder[weight][not transposed])
    builder.count_macs(prod(builder.shape(x)) * len(outputs), [*axes, outputs])
    _add_layer(builder, x, weight, bias, outputs, -1, transposed=transposed)
    builder.emit([*axes[:-1], builder[weight][transposed]])


def _add_layer(
    builder: DependencyBuilder, x: int, weight: int, bias: int | None, outputs: Axis, dim: int, **kind: Any
) -> None:
    tape = builder.path.tape
    if bias is not None:
        shape = builder.shape(builder.op.outputs[0])[dim:][:1]
        aligned(builder, shape, [([outputs], shape), (builder[bias], builder.shape(bias))])
    source = weight
    while not tape.values[source].name and source in tape.maker and tape.ops[tape.maker[source]].inputs:
        source = max(tape.ops[tape.maker[source]].inputs, key=lambda value: prod(builder.shape(value)))
    if not kind.get("depthwise"):
        builder.read(x, dim)
    if (name := tape.values[source].name) and builder.is_live(x):
        kind.setdefault("direct", source == weight)
        builder.path.layers.append(Layer(builder.index, name, builder.units(x, dim), outputs, dim, **kind))
        builder.produced.update(outputs.tolist())


def matmul(builder: DependencyBuilder, op: Op) -> None:
    *added, left, right = op.inputs
    sizes, other = builder.shape(left), builder.shape(right)
    if len(other) == 2 and not builder.is_live(right) and all(len(builder.shape(v)) == 1 for v in added):
        return _dense(builder, left, right, added[0] if added else None, transposed=True)
    shape = builder.shape(op.outputs[0])
    if min(len(sizes), len(other)) < 2:
        builder.count_macs(prod(shape) * sizes[-1], [])
        return unknown(builder, op)
    a, b = builder[left], builder[right]
    axes = [*aligned(builder, shape[:-2], [(a[:-2], sizes[:-2]), (b[:-2], other[:-2])]), a[-2], b[-1]]
    builder.count_macs(prod(shape) * sizes[-1], [*axes, builder.tie(a[-1], b[-2])])
    builder.read(*((left, -1) if builder.is_live(left) else (right, -2)))
    return builder.emit(
        aligned(builder, shape, [(axes, shape), *((builder[v], builder.shape(v)) for v in added)])
    )


def einsum(builder: DependencyBuilder, op: Op) -> None:
    given, arrow, wanted = op["equation"].replace(" ", "").partition("->")
    if not arrow:
        return unknown(builder, op)
    wanted = _spelt_out(wanted, len(builder.shape(op.outputs[0])))
    places: dict[str, list[tuple[int, int]]] = {}
    for value, letters in zip(op.inputs, given.split(","), strict=True):
        for dim, letter in enumerate(_spelt_out(letters, len(builder.shape(value)))):
            if builder.shape(value)[dim] != 1:
                places.setdefault(letter, []).append((value, dim))
    axes = {letter: builder.tie(*(builder[v][dim] for v, dim in found)) for letter, found in places.items()}
    summed = [letter for letter in places if letter not in wanted]
    for letter in summed:
        builder.read(*max(places[letter], key=lambda place: builder.is_live(place[0])))
    if summed and len(op.inputs) == 2:
        builder.count_macs(
            prod(builder.shape(v)[dim] for (v, dim), *_ in places.values()), list(axes.values())
        )
    return builder.emit([axes.get(letter) for letter in wanted])


def _spelt_out(letters: str, rank: int) -> str:
    """Digits for the dimensions that an ellipsis stands for, counted from the last."""
    return letters.replace("...", digits[: rank - len(letters) + 3][::-1])


def attention(builder: DependencyBuilder, op: Op) -> None:
    (query, key, value), shape = (
        (builder[op[name]] for name in ("query", "key", "value")),
        builder.shape(op.outputs[0]),
    )
    scores = (*shape[:-1], builder.shape(op["key"])[-2])
    operands: list[tuple[Axes, Any]] = [
        ([*builder[v][:-2], None, None], (*builder.shape(v)[:-2], 1, 1)) for v in op.inputs
    ]
    heads = aligned(builder, scores, operands)[:-2]
    builder.freeze(
        [query[-2], key[-2], value[-2], *(builder[op.inputs[3]][-2:] if len(op.inputs) > 3 else [])]
    )
    width = builder.tie(query[-1], key[-1])
    if op["scale"] is None:
        builder.freeze([width], f"{op} takes its scale from their number")
        if width is not None:  # whole heads can go instead
            builder.refute([query[-1], key[-1], value[-1]])
    if op["enable_gqa"]:
        builder.freeze([*query[:-2], *key[:-2], *value[:-2]])
    builder.read(op["query"], -1)
    builder.count_macs(prod(scores) * builder.shape(op["query"])[-1], [*heads, width])
    builder.count_macs(prod(scores) * shape[-1], [*heads, value[-1]])
    builder.emit([*heads, None, value[-1]])


def recurrent(builder: DependencyBuilder, op: Op) -> None:
    """With packed sequences or projections. Its widths stay, but a budget must still count it."""
    matrices = [shape for ref in op["params"] if len(shape := builder.shape(ref.value)) == 2]
    builder.count_macs(prod(builder.shape(op.inputs[0])[:-1]) * sum(map(prod, matrices)), [])
    unknown(builder, op)


def recurrence(builder: DependencyBuilder, op: Op) -> None:
    """A hidden unit has a row in each gate, and a column too."""
    (rows, columns), (*steps, gates) = builder[op["weight"]], builder[op["gates"]]
    assert rows is not None
    builder.freeze(steps)
    builder.tie(rows, gates, *(builder[op["bias"]] if op["bias"] is not None else ()))
    hidden = builder.tie(builder.tie_across(rows.reshape(-1, builder.shape(op["weight"])[1]), 1), columns)
    tape = builder.path.tape
    for state in (ref.value for ref in op["state"]):
        builder.freeze(builder[state][:2])
        is_blank = state in tape.maker and tape.ops[tape.maker[state]].name in ("zeros", "new_zeros")
        if not (is_blank and op["index"]):  # zeros need only be as many for each layer
            builder.tie(hidden, builder[state][2])
    builder.emit([None, None, hidden], [None, hidden], [None, hidden])


def feedback(builder: DependencyBuilder, op: Op) -> None:
    x, rows = op["input"], builder.units(op["weight"], 0)
    builder.count_macs(prod(builder.shape(x)) * len(rows), [builder[x][-1], rows])
    _add_layer(builder, x, op["weight"], None, rows, -1)
    builder.emit(builder[x])


def final_states(builder: DependencyBuilder, op: Op) -> None:
    """All layers and directions have one `hidden_size`. Stacked states have the very same units."""
    states = [ref.value for ref in op["hidden"]]
    if any(map(builder.path.tape.is_used, op.outputs[1:])):
        builder.tie(*(builder[state][-1] for state in states))
    builder.balance(builder.units(state, -1) for state in states)
    builder.emit(builder[op["output"]], *[[None, *builder[states[0]]]] * 2)


def embedding(builder: DependencyBuilder, op: Op) -> None:
    rows, columns = builder[op["weight"]]
    builder.freeze([rows])
    builder.emit([*builder[op["indices"]], columns])


def per_channel(builder: DependencyBuilder, op: Op) -> None:
    x, *vectors = op.inputs
    axes = builder[x]
    if full := [builder[vector][0] for vector in vectors if prod(builder.shape(vector)) > 1]:
        axes[1] = builder.tie(axes[1], *full)
    builder.emit(axes)


def group_norm(builder: DependencyBuilder, op: Op) -> None:
    per_channel(builder, op)
    builder.read(op["input"], 1)
    if op["num_groups"] > 1:
        builder.balance(builder.units(op["input"], 1).reshape(op["num_groups"], -1))


def layer_norm(builder: DependencyBuilder, op: Op) -> None:
    shape = builder.shape(op["input"])
    builder.emit(aligned(builder, shape, [(builder[v], builder.shape(v)) for v in op.inputs]))
    for back in range(len(op["normalized_shape"])):
        builder.read(op["input"], -1 - back)
