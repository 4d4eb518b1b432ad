"""Keep some of each tensor's channels."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from torch import nn

from secateur.graph import Selection
from secateur.graph.attributes import Attribute, Widths
from secateur.graph.slicing import Indices, Slices, slice_tensors
from secateur.transforms.base import Transform, require

MAX_INDEX = 2**31 - 1
_DIMENSIONS = {str(dim) for dim in range(8)}


@dataclass(frozen=True, eq=False)
class SliceChannels(Transform):
    fields: ClassVar = {"kept": list, "tensors": dict, "widths": list}

    tensors: Slices = field(default_factory=dict)
    selection: Selection = field(default_factory=dict)
    """The same in terms of the graph's groups. It is not saved."""
    widths: Widths = field(default_factory=dict)

    def apply(self, model: nn.Module) -> nn.Module:
        return slice_tensors(model, self.tensors, self.widths, share_uncut=True)

    def to_json(self) -> dict[str, Any]:
        """Many tensors keep the same channels, so each list is stored once and referred to by position."""
        table: dict[str, tuple[int, Indices]] = {}

        def position(indices: Indices) -> int:
            return table.setdefault(repr(indices), (len(table), indices))[0]

        tensors = {
            name: {str(dim): position(indices) for dim, indices in kept.items()}
            for name, kept in self.tensors.items()
        }
        widths = [[module, list(keys), width] for (module, keys), width in self.widths.items()]
        return {"kept": [indices for _, indices in table.values()], "tensors": tensors, "widths": widths}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        table, tensors = record["kept"], {}
        for place, indices in enumerate(table):
            require(_are_indices(indices), f"kept[{place}] must list distinct indices from 0 to {MAX_INDEX}")
        for name, kept in record["tensors"].items():
            require(
                isinstance(kept, dict)
                and kept.keys() <= _DIMENSIONS
                and all(type(position) is int and 0 <= position < len(table) for position in kept.values()),
                f"{name!r:.80} must map dimensions to positions in kept",
            )
            tensors[name] = {int(dim): table[position] for dim, position in kept.items()}
        require(all(map(_is_width, record["widths"])), "each of widths must be a module, keys and a number")
        return cls(tensors, widths={Attribute(x, tuple(keys)): width for x, keys, width in record["widths"]})


def _is_width(entry: Any) -> bool:
    match entry:
        case [str(), list(keys), width]:
            return type(width) is int and width > 0 and all(type(key) in (str, int) for key in keys)
    return False


def _are_indices(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    rows = value if isinstance(value[0], list) else [value]
    return all(
        isinstance(row, list)
        and all(type(index) is int and 0 <= index <= MAX_INDEX for index in row)
        and 0 < len(set(row)) == len(row) == len(rows[0])
        for row in rows
    )
