"""What is done to a model: a list of transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from secateur.data import Batch
from secateur.graph import ExecutionPath, Graph, Selection, copy_of
from secateur.graph.tracing import path_of
from secateur.transforms.base import Transform, require_fields
from secateur.transforms.blocks import RemoveBlocks
from secateur.transforms.channels import SliceChannels
from secateur.transforms.factors import Factorise
from secateur.transforms.resolution import Resize

TRANSFORMS: tuple[type[Transform], ...] = (SliceChannels, RemoveBlocks, Factorise, Resize)
"""In the order in which they apply."""


@dataclass(frozen=True, eq=False)
class Plan:
    transforms: Sequence[Transform] = ()
    """At most one of each kind."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The decisions behind it, as JSON for the report."""
    trained: nn.Module | None = None
    """The edited model, if choosing the plan took training whose weights are to be kept."""

    @classmethod
    def keeping(cls, graph: Graph, selection: Selection, *others: Transform, **notes: Any) -> Plan:
        return cls(
            [SliceChannels(graph.slices(selection), selection, graph.stored_widths(selection)), *others],
            notes,
        )

    def __getitem__[T: Transform](self, kind: type[T]) -> T:
        return next((transform for transform in self.transforms if isinstance(transform, kind)), kind())

    @property
    def selection(self) -> Selection:
        return self[SliceChannels].selection

    def apply(self, model: nn.Module, *, share_uncut: bool = False) -> nn.Module:
        """An edited copy. For a passing trial, it may share the tensors that stay whole with `model`."""
        for kind in TRANSFORMS:
            model = self[kind].apply(model)
        return model if share_uncut else copy_of(model)

    def trace(self, model: nn.Module, graph: Graph, example: Batch) -> ExecutionPath:
        """A pass of the edited model, from which its costs are counted."""
        script = None if self[RemoveBlocks].names or self[Factorise].ranks else graph.path.tape
        return path_of(model, self[Resize](example), script)

    def to_json(self) -> dict[str, Any]:
        return {key: value for kind in TRANSFORMS for key, value in self[kind].to_json().items()}

    @classmethod
    def from_json(cls, record: Any) -> Plan:
        """A transform whose fields are absent changes nothing."""
        record = cls().to_json() | record if isinstance(record, dict) else record
        require_fields(record, "a cut", **{key: x for kind in TRANSFORMS for key, x in kind.fields.items()})
        return cls([kind.from_json(record) for kind in TRANSFORMS])
