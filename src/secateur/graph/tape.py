"""One forward pass, as the operators that it ran."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

aten = torch.ops.aten


@dataclass(frozen=True)
class Ref:
    """Stands for a tensor among an operator's arguments."""

    value: int


@dataclass
class Value:
    shape: tuple[int, ...]
    dtype: torch.dtype
    live: bool = False
    """Whether it depends on the model's input."""
    name: str | None = None
    """Set for a parameter or a buffer."""
    constant: torch.Tensor | None = None
    """Set for a tensor that is neither an input nor an operator's result."""
    base: int | None = None
    """Set for a view or an in-place result: the value whose memory it shares."""

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_mask(self) -> bool:
        return self.dtype == torch.bool


@dataclass(eq=False)
class Op:
    func: Any
    arguments: dict[str, Any]
    outputs: list[int]
    source: str
    """The file and line that called it."""
    decision: Any = None
    """Its result, if that steered the pass: a branch taken, or the boxes that a detector kept."""

    @cached_property
    def name(self) -> str:
        """The operator's name, the same for its in-place form."""
        return operator_name(self.func)

    @cached_property
    def inputs(self) -> list[int]:
        items = (
            item for given in self.arguments.values() for item in (given if type(given) is list else [given])
        )
        return [item.value for item in items if isinstance(item, Ref)]

    @cached_property
    def written(self) -> list[int]:
        """The inputs that it overwrites."""
        given = (self.arguments.get(arg.name) for arg in self.func._schema.arguments if arg.is_write)
        return [item.value for item in given if isinstance(item, Ref)]

    def __getitem__(self, name: str) -> Any:
        """An argument, or its default. A tensor comes as the number of its value."""
        default = next((arg.default_value for arg in self.func._schema.arguments if arg.name == name), None)
        given = self.arguments.get(name, default)
        return given.value if isinstance(given, Ref) else given

    def __str__(self) -> str:
        return f"{self.name} at {self.source}"


@dataclass(frozen=True)
class Call:
    """A submodule's part of the tape."""

    module: str
    ops: range
    inputs: list[int]
    output: int | None
    """Set if it returned one bare tensor."""


@dataclass
class Tape:
    values: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    returned: Any = None
    """What the model gave. `outputs` are its tensors."""
    calls: list[Call] = field(default_factory=list)
    reads: list[tuple[int, str, str]] = field(default_factory=list)
    """If they were watched: before which operator a module's attribute of whole numbers was read."""
    training: bool = False
    dynamic: bool = False
    """Whether the data steered the pass. If so, the tape holds for its own batch alone."""
    failure: tuple[str, Exception] | None = None
    """Where and why the pass stopped, if it did not finish."""

    @cached_property
    def outline(self) -> list[tuple[Any, ...]]:
        """Equal for two passes that ran the same operators on the same weights, whatever their sizes."""
        return [(op.func, *(self.values[value].name for value in op.inputs)) for op in self.ops]

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """The operators that take each value."""
        users = defaultdict(list)
        for index, op in enumerate(self.ops):
            for value in op.inputs:
                users[value].append(index)
        return users

    def sole_user(self, value: int) -> int | None:
        """The only operator that sees this value."""
        users = self.users.get(value, [])
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def is_used(self, value: int) -> bool:
        return bool(self.users.get(value)) or value in self.outputs

    def base_of(self, value: int) -> int:
        return value if (base := self.values[value].base) is None else base

    def is_overwritten(self, value: int) -> bool:
        return any(self.base_of(x) == self.base_of(value) for op in self.ops for x in op.written)

    @cached_property
    def maker(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}


def operator_name(func: Any) -> str:
    name = func._schema.name.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


def execute(func: Any, arguments: dict[str, Any]) -> Any:
    """Run an operator so that its result does not depend on its input's memory layout."""
    if func is aten.view.default:
        return arguments["self"].reshape(arguments["size"])
    if func is aten.view_as.default:
        return arguments["self"].reshape_as(arguments["other"])
    if func is aten.view_as_complex.default and arguments["self"].stride(-1) != 1:
        return torch.view_as_complex(arguments["self"].contiguous())
    if func is aten.lift_fresh.default:
        return arguments["self"].clone()
    return func(**arguments)


def picked(source: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    if indices.ndim == source.ndim:
        return source.gather(dim, indices)
    return source.gather(dim, indices.unsqueeze(dim)).squeeze(dim)
