"""The ties between channels that operator rules declare, and the constraints on them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from secateur.graph.parts import FIXED, Axes, Axis, Consumer, ExecutionPath, Term
from secateur.graph.tape import Op, Tape


class DependencyBuilder:
    """Gives each index of each weight a provisional unit of its own. Ties then merge them."""

    path: ExecutionPath
    op: Op
    index: int

    def __init__(self, tapes: Iterable[Tape], wrong_guesses: Counter[Hashable]) -> None:
        self.count = FIXED + 1
        self.tensors: dict[str, Axes] = {}
        self.ties: list[tuple[Axis, Axis]] = []
        self.frozen: list[tuple[Axis, str]] = []
        self.balanced: list[tuple[Sequence[Axis], str]] = []
        self.produced: set[int] = set()
        self.open_guesses: dict[Op, Hashable] = {}
        self.carried: list[tuple[Op, Axis]] = []
        """The units that each guess about a reshape has chosen, where it has another reading."""
        self.refuted: set[Hashable] = set()
        self._wrong_guesses = wrong_guesses
        self.uses: dict[str | None, list[Op]] = defaultdict(list)
        """The operators that take each parameter or buffer."""
        for tape in tapes:
            for op in tape.ops:
                for value in op.inputs:
                    self.uses[tape.values[value].name].append(op)

    def begin(self, tape: Tape) -> ExecutionPath:
        self.path = ExecutionPath(tape)
        for number, value in enumerate(tape.values):
            if value.name and value.name not in self.tensors:
                self.tensors[value.name] = [self.fresh(size) for size in value.shape]
            self.path.axes[number] = self.tensors[value.name] if value.name else [None] * len(value.shape)
        return self.path

    def __getitem__(self, value: int) -> Axes:
        return list(self.path.axes[value])

    def shape(self, value: int) -> tuple[int, ...]:
        return self.path.tape.values[value].shape

    def is_live(self, value: int) -> bool:
        return self.path.tape.values[value].live

    def units(self, value: int, dim: int) -> Axis:
        axis = self.path.axes[value][dim]
        return np.full(self.shape(value)[dim], FIXED) if axis is None else axis

    def emit(self, *results: Axes) -> None:
        """Set the axes of the operator's results. One set of axes serves for all of them."""
        for value, axes in zip(self.op.outputs, results * len(self.op.outputs), strict=False):
            assert len(axes) == len(self.shape(value)), self.op
            self.path.axes[value] = axes

    def fresh(self, size: int) -> Axis | None:
        if size <= 1:
            return None
        self.count += size
        return np.arange(self.count - size, self.count)

    def tie(self, *axes: Axis | None) -> Axis | None:
        """Make these one axis, index by index."""
        present = [axis for axis in axes if axis is not None]
        if len(present) < len(axes):
            self.freeze(present, f"{self.op} joins them to channels that cannot change")
            return None
        first = next(filter(self.is_produced, present), present[0])
        self.ties += [(first, other) for other in present if other is not first]
        return first

    def tie_across(self, units: np.ndarray, dim: int) -> Axis:
        """Tie all of each slice along `dim` into one unit."""
        table = np.moveaxis(units, dim, -1).reshape(-1, units.shape[dim])
        self.ties.append((np.broadcast_to(table[0], table.shape).ravel(), table.ravel()))
        return table[0]

    def is_produced(self, axis: Axis) -> bool:
        """Whether it is known to hold a layer's outputs, as opposed to positions, say."""
        return int(axis.max()) in self.produced

    def freeze(self, axes: Iterable[Axis | None], why: str | None = None) -> None:
        why = why or f"{self.op} depends on their number or order"
        self.frozen += [(axis.ravel(), why) for axis in axes if axis is not None]

    def balance(self, parts: Iterable[Axis], cause: str | None = None) -> None:
        """Each of these must lose the same share of its channels."""
        self.balanced.append((list(parts), cause or str(self.op)))

    def read(self, value: int, dim: int) -> None:
        axis = self.path.axes[value][dim]
        if axis is not None and self.is_live(value) and self.path.tape.values[value].is_float:
            self.path.consumers.append(Consumer(self.index, value, dim, axis))

    def count_macs(self, macs: float, axes: Axes) -> None:
        self.path.macs.append(Term(macs, axes, self.index))

    def guess(self, options: int, case: Hashable = None) -> int | None:
        """Which reading of this operator to try, or None once all have failed.

        A tape shows the sizes that an operator got, but not how `forward` came by them. A trial cut tells,
        and the answer holds for every call from the same line that is the same `case`.
        """
        question = (str(self.op), case)
        if self._wrong_guesses[question] >= options:
            return None
        self.open_guesses[self.op] = question
        return self._wrong_guesses[question]

    def refute(self, axes: Iterable[Axis | None]) -> None:
        """These would have to stay, so a reshape that has put the channels there had better try elsewhere."""
        units = np.concatenate([[FIXED], *(axis for axis in axes if axis is not None)])
        self.refuted |= {
            self.open_guesses[op] for op, axis in self.carried if axis[0] != FIXED and axis[0] in units
        }

    def hard_coded(self, axes: Iterable[Axis | None]) -> None:
        self.freeze(axes, f"{self.op} hard-codes their number")
