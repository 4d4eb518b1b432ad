"""From the linker's ties and constraints to channel groups."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from secateur.graph.channels import Frozen, Graph, Group
from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import FIXED, Axis, ExecutionPath, Layer, relabelled


def group_channels(
    builder: DependencyBuilder, paths: list[ExecutionPath], served: int, batch_size: int
) -> tuple[Graph, np.ndarray]:
    """The graph, and the final unit of each provisional one. It keeps the first `served` paths."""
    unit = _components(builder.count, builder.ties)
    layers = [layer for path in paths[:served] for layer in path.layers]
    reasons = _reasons(builder, unit, layers)
    partition = _partitions(builder, paths, unit, reasons)
    balanced = [np.unique(partition[unit[np.concatenate(parts)]]) for parts, _ in builder.balanced]
    family = _components(
        partition.max() + 1, [(partitions, np.roll(partitions, 1)) for partitions in balanced]
    )[partition]
    _freeze_unbalanceable(builder, unit, partition, family, reasons)

    groups: list[Group] = []
    final = np.full(len(partition), FIXED)
    taken: Counter[str] = Counter()
    for layer in layers:
        for first in unit[layer.outputs]:
            if not reasons[first] and final[first] == FIXED:
                members = np.flatnonzero(family == family[first])
                final[members] = final.max() + 1 + np.arange(len(members))
                taken[layer.name] += 1
                name = layer.name if taken[layer.name] == 1 else f"{layer.name}#{taken[layer.name]}"
                groups.append(
                    Group(name, final[members], np.unique(partition[members], return_inverse=True)[1])
                )

    frozen = {
        Frozen(layer.name, count, reason): None
        for layer in layers
        for reason, count in Counter(reasons[unit[layer.outputs]] if len(layer.outputs) > 1 else []).items()
        if reason
    }
    numbers = final[unit]
    tensors = {name: relabelled(axes, numbers.take) for name, axes in builder.tensors.items()}
    served_paths = [path.relabelled(numbers.take) for path in paths[:served]]
    return Graph(groups, list(frozen), tensors, served_paths, batch_size), numbers


def _components(count: int, pairs: Iterable[tuple[Axis, Axis]]) -> np.ndarray:
    left, right = (np.concatenate(side) for side in zip(([0], [0]), *pairs, strict=True))
    links = coo_array((np.ones(len(left), bool), (left, right)), (count, count))
    return connected_components(links, directed=False)[1]


def _reasons(builder: DependencyBuilder, unit: np.ndarray, layers: list[Layer]) -> np.ndarray:
    """Why each unit must stay. That is empty for one that may go."""
    reasons = np.full(unit.max() + 1, "no layer produces them in eval mode", object)
    for layer in layers:
        if not layer.depthwise:
            reasons[unit[layer.outputs]] = ""
    stored = [axis.ravel() for axes in builder.tensors.values() for axis in axes if axis is not None]
    unstored = np.setdiff1d(np.flatnonzero(reasons == ""), unit[np.concatenate([[FIXED], *stored])])
    reasons[unstored] = "no parameter has a dimension for them"
    reasons[unit[FIXED]] = "they are joined to channels that cannot change"
    for axis, why in reversed(builder.frozen):
        reasons[unit[axis[axis != FIXED]]] = why
    return reasons


def _partitions(
    builder: DependencyBuilder, paths: list[ExecutionPath], unit: np.ndarray, reasons: np.ndarray
) -> np.ndarray:
    """Units that appear equally often on every axis are interchangeable, as far as sizes go."""
    axes = {id(a): a for path in paths for axes in path.axes.values() for a in axes if a is not None}
    parts = [*axes.values(), *(part for parts, _ in builder.balanced for part in parts)]
    marks = np.random.default_rng(0).integers(1 << 63, size=len(parts), dtype=np.uint64)
    signature = (reasons != "").astype(np.uint64)
    for part, mark in zip(parts, marks, strict=True):
        np.add.at(signature, unit[part.ravel()], mark)
    return np.unique(signature, return_inverse=True)[1]


def _freeze_unbalanceable(
    builder: DependencyBuilder,
    unit: np.ndarray,
    partition: np.ndarray,
    family: np.ndarray,
    reasons: np.ndarray,
) -> None:
    constraint = {family[unit[parts[0][0]]]: op for parts, op in reversed(builder.balanced)}
    free = reasons == ""
    for index in np.unique(family[free]):
        members = np.flatnonzero(family == index)
        op, partitions = constraint.get(index), np.unique(partition[members], return_inverse=True)[1]
        if not free[members].all():
            reasons[members[free[members]]] = f"{op} keeps them in step with channels that cannot change"
        elif len(Group("", members, partitions).widths()) == 1:
            reasons[members] = f"{op} leaves no smaller width" if op else "they are too few to cut"
