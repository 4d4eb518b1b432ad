"""A model's channel groups, and selections of their channels."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import nn

from secateur.graph.attributes import Attribute, Widths
from secateur.graph.parts import Axes, Axis, ExecutionPath, Layer, relabelled
from secateur.graph.slicing import Indices, Slices, slice_tensors

Selection = dict["Group", np.ndarray]
"""The channels that each group keeps, numbered within the group. A group that is absent keeps all."""


@dataclass(frozen=True, eq=False)
class Group:
    """Channels that are alike in where they appear, so that a method may choose among them."""

    name: str
    units: np.ndarray
    partitions: np.ndarray
    """Each channel's. All partitions must lose the same share, for a `chunk` or a grouped convolution."""

    def __repr__(self) -> str:
        return f"Group({self.name}, {self.size} channels)"

    @property
    def size(self) -> int:
        return len(self.units)

    @cached_property
    def step(self) -> int:
        """The fewest channels that can go at once."""
        return self.size // int(np.gcd.reduce(np.bincount(self.partitions)))

    @property
    def narrowest(self) -> int:
        """A lone channel would broadcast, or vanish in a `squeeze`, so two is the least."""
        return min(
            self.size, self.step * (2 if np.bincount(self.partitions).min() * self.step == self.size else 1)
        )

    def widths(self, multiple: int = 1) -> list[int]:
        """The sizes that it may take, from its own downwards."""
        smaller = range(self.size - self.step, self.narrowest - 1, -self.step)
        return [self.size, *(width for width in smaller if width % multiple == 0)]

    def removal_order(self, importance: np.ndarray) -> np.ndarray:
        """Its channels, the least important first, with each step shared among the partitions."""
        order = np.argsort(importance, kind="stable")
        turn = np.empty(self.size, int)
        for partition in range(self.partitions.max() + 1):
            members = order[self.partitions[order] == partition]
            turn[members] = np.arange(len(members)) * (self.size // self.step) // len(members)
        return order[np.argsort(turn[order], kind="stable")]

    def best(self, importance: np.ndarray, width: int) -> np.ndarray:
        """The `width` channels to keep. `width` must be one of `widths()`."""
        return np.sort(self.removal_order(importance)[self.size - width :])

    def positions(self, axis: Axis) -> np.ndarray:
        """The group's channel at each index of `axis`, or -1."""
        return np.where((axis >= self.units[0]) & (axis <= self.units[-1]), axis - self.units[0], -1)


@dataclass(frozen=True)
class Frozen:
    layer: str
    channels: int
    reason: str


@dataclass(frozen=True, eq=False)
class Graph:
    groups: list[Group]
    """From input to output. Their units are consecutive, from 1."""
    frozen: list[Frozen]
    tensors: dict[str, Axes]
    paths: list[ExecutionPath]
    """The example's way through the model in eval mode, then any branches that reach other layers."""
    batch_size: int
    ignored: Collection[str] = ()
    """The submodules that the user wants left as they are."""
    stored: dict[Attribute, Axis] = field(default_factory=dict)
    """The numbers in which modules repeat the length of an axis."""

    @property
    def path(self) -> ExecutionPath:
        return self.paths[0]

    @cached_property
    def layers(self) -> list[Layer]:
        """Each weight's first use."""
        found: dict[str, Layer] = {}
        for path in self.paths:
            for layer in path.layers:
                found.setdefault(layer.weight, layer)
        return list(found.values())

    @cached_property
    def owners(self) -> np.ndarray:
        """The index of each unit's group. Unit 0 has -1."""
        return np.repeat(np.arange(-1, len(self.groups)), [1, *(group.size for group in self.groups)])

    def groups_on(self, axis: Axis) -> list[Group]:
        return [self.groups[index] for index in np.unique(self.owners[axis]) if index >= 0]

    def best(self, importance: Mapping[Group, np.ndarray], widths: Iterable[int]) -> Selection:
        """The most important channels of each group, for these widths."""
        return {g: g.best(importance[g], width) for g, width in zip(self.groups, widths, strict=True)}

    def survivors(self, selection: Selection) -> np.ndarray:
        """Whether each unit stays."""
        stays = np.ones(len(self.owners), bool)
        for group, kept in selection.items():
            stays[group.units] = np.isin(np.arange(group.size), kept)
        return stays

    def slices(self, selection: Selection) -> Slices:
        stays = self.survivors(selection)
        kept = {
            name: {
                dim: _indices(stays[a]) for dim, a in enumerate(axes) if a is not None and not stays[a].all()
            }
            for name, axes in self.tensors.items()
        }
        return {name: dims for name, dims in kept.items() if dims}

    def stored_widths(self, selection: Selection) -> Widths:
        stays = self.survivors(selection)
        return {name: int(stays[axis].sum()) for name, axis in self.stored.items() if not stays[axis].all()}

    def sliced(self, model: nn.Module, selection: Selection, *, share_uncut: bool = False) -> nn.Module:
        return slice_tensors(
            model, self.slices(selection), self.stored_widths(selection), share_uncut=share_uncut
        )

    def resized(self, path: ExecutionPath) -> Graph:
        """The same groups, with the sizes of another pass that ran the same operators."""
        macs = [replace(own, count=other.count) for own, other in zip(self.path.macs, path.macs, strict=True)]
        return replace(self, paths=[replace(self.path, tape=path.tape, macs=macs)])

    def after(self, selection: Selection) -> Graph:
        """The graph of the cut model, with its groups in the same order. Its tapes keep the old sizes."""
        stays = self.survivors(selection)
        numbers = np.cumsum(stays) - 1

        def narrowed(axis: Axis) -> Axis:
            return numbers[axis[stays[axis]]].reshape(*axis.shape[:-1], -1)

        def share(axes: Axes) -> float:
            return float(np.prod([stays[axis].mean() for axis in axes if axis is not None]))

        paths = [
            replace(r, macs=[replace(t, count=t.count * share(t.axes)) for t in r.macs]) for r in self.paths
        ]
        return replace(
            self,
            groups=[Group(g.name, narrowed(g.units), g.partitions[stays[g.units]]) for g in self.groups],
            tensors={name: relabelled(axes, narrowed) for name, axes in self.tensors.items()},
            paths=[path.relabelled(narrowed) for path in paths],
            stored={name: narrowed(axis) for name, axis in self.stored.items()},
        )


def _indices(stays: np.ndarray) -> Indices:
    return np.nonzero(stays)[-1].reshape(*stays.shape[:-1], -1).tolist()
