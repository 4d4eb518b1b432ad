"""A model's history, and its form as plain data: the plan."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from secateur.errors import SecateurError
from secateur.graph.plain import unwrapped
from secateur.graph.surgery import Cut, Indices
from secateur.models import Origin

FORMAT = 1
MAX_CUTS = 1000
MAX_INDEX = 2**31 - 1

_ATTRIBUTE = "_secateur_plan"
_DIMENSIONS = {str(dim) for dim in range(8)}


@dataclass(frozen=True)
class Lineage:
    origin: Origin | None = None
    """How to build the full-size model. A user's own has none."""
    cuts: list[Cut] = field(default_factory=list)
    """Each one indexes the tensors that the one before left."""

    def to_json(self) -> dict[str, Any]:
        origin = self.origin and self.origin.to_json()
        return {"format": FORMAT, "origin": origin, "cuts": [_encoded(cut) for cut in self.cuts]}

    @classmethod
    def from_json(cls, plan: Any) -> "Lineage":
        version = plan.get("format") if isinstance(plan, dict) else None
        _require(type(version) is int and version >= 1, "not a Secateur plan")
        _require(version == FORMAT, f"format {version} is newer than this release reads; upgrade Secateur")
        _require_fields(plan, "the plan", format=int, origin=dict | None, cuts=list)
        _require(len(plan["cuts"]) <= MAX_CUTS, f"a plan holds at most {MAX_CUTS} cuts")
        origin = None if plan["origin"] is None else Origin.from_json(plan["origin"])
        return cls(origin, [_decoded(cut) for cut in plan["cuts"]])


def lineage_of(model: nn.Module) -> Lineage:
    """The model's history, which is empty if Secateur has not met it."""
    plan = vars(unwrapped(model)).get(_ATTRIBUTE)
    return Lineage() if plan is None else Lineage.from_json(plan)


def set_lineage(model: nn.Module, lineage: Lineage) -> None:
    """Keep the history on the model as plain data, so that it still pickles without Secateur."""
    vars(unwrapped(model))[_ATTRIBUTE] = lineage.to_json()


def _encoded(cut: Cut) -> dict[str, Any]:
    """Many tensors keep the same channels, so each list is stored once and referred to by position."""
    table: dict[str, tuple[int, Indices]] = {}

    def position(indices: Indices) -> int:
        return table.setdefault(repr(indices), (len(table), indices))[0]

    tensors = {
        name: {str(dim): position(indices) for dim, indices in kept.items()}
        for name, kept in cut.tensors.items()
    }
    return {"kept": [indices for _, indices in table.values()], "tensors": tensors, "blocks": [*cut.blocks]}


def _decoded(cut: Any) -> Cut:
    _require_fields(cut, "a cut", kept=list, tensors=dict, blocks=list)
    table = cut["kept"]
    for position, indices in enumerate(table):
        _require(_are_indices(indices), f"kept[{position}] must list distinct indices from 0 to {MAX_INDEX}")
    for name, kept in cut["tensors"].items():
        _require(
            isinstance(kept, dict)
            and kept.keys() <= _DIMENSIONS
            and all(type(position) is int and 0 <= position < len(table) for position in kept.values()),
            f"{name!r:.80} must map dimensions to positions in kept",
        )
    _require(all(isinstance(name, str) for name in cut["blocks"]), "blocks must be a list of names")
    tensors = {
        name: {int(dim): table[position] for dim, position in kept.items()}
        for name, kept in cut["tensors"].items()
    }
    return Cut(tensors, cut["blocks"])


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


def _require_fields(record: Any, what: str, **types: Any) -> None:
    has_fields = isinstance(record, dict) and record.keys() == types.keys()
    _require(has_fields, f"{what} must have exactly the fields {', '.join(types)}")
    for name, kind in types.items():
        _require(isinstance(record[name], kind), f"{name} cannot be {record[name]!r:.40}")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise SecateurError(problem)
