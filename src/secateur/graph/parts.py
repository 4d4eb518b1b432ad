"""What the operator rules find in a tape.

A *unit* is a set of channels, in any number of tensors, that stay or go as one. An *axis* gives the unit at
each index of one dimension. Unit 0 is whatever must stay, and a dimension that is all unit 0 has no axis.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from secateur.graph.tape import Tape

FIXED = 0
Axis = np.ndarray
Axes = list[Axis | None]


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or a linear map."""

    op: int
    weight: str
    """The parameter that holds its weights, or that they are computed from."""
    inputs: Axis
    outputs: Axis
    dim: int
    """The channels' dimension in its input and output, counted from the end."""
    groups: int = 1
    transposed: bool = False
    direct: bool = True
    """Whether the operator takes the parameter as it is, so that it can be refitted."""
    depthwise: bool = False

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")


@dataclass(frozen=True, eq=False)
class Consumer:
    """An operator that mixes channels, and so feels the loss of one."""

    op: int
    value: int
    dim: int
    units: Axis


@dataclass(frozen=True, eq=False)
class Term:
    """A count that shrinks in proportion to each of its axes."""

    count: float
    axes: Axes
    op: int = -1


@dataclass(frozen=True, eq=False)
class ExecutionPath:
    """One way through the model."""

    tape: Tape
    axes: dict[int, Axes] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    consumers: list[Consumer] = field(default_factory=list)
    macs: list[Term] = field(default_factory=list)
    """For the tape's whole batch."""

    def relabelled(self, change: Callable[[Axis], Axis]) -> ExecutionPath:
        return ExecutionPath(
            self.tape,
            {value: relabelled(axes, change) for value, axes in self.axes.items()},
            [replace(x, inputs=change(x.inputs), outputs=change(x.outputs)) for x in self.layers],
            [replace(x, units=units) for x in self.consumers if (units := change(x.units)).any()],
            [replace(x, axes=relabelled(x.axes, change)) for x in self.macs],
        )


def relabelled(axes: Axes, change: Callable[[Axis], Axis]) -> Axes:
    changed = (None if axis is None else change(axis) for axis in axes)
    return [axis if axis is not None and axis.any() else None for axis in changed]
