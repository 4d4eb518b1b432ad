"""One kind of edit to a model's architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

from torch import nn

from secateur.errors import SecateurError


class Transform(ABC):
    """Made with no arguments, it changes nothing."""

    fields: ClassVar[dict[str, Any]]
    """Its own keys in a saved plan."""

    @abstractmethod
    def apply(self, model: nn.Module) -> nn.Module:
        """The edited model. `model` stays as it was, and the two may share tensors."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """`record` has the fields, of the right types. Their contents come from a file, unchecked."""


def require_fields(record: Any, what: str, **types: Any) -> None:
    has_fields = isinstance(record, dict) and record.keys() == types.keys()
    require(has_fields, f"{what} must have exactly the fields {', '.join(types)}")
    for name, kind in types.items():
        require(isinstance(record[name], kind), f"{name} cannot be {record[name]!r:.40}")


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise SecateurError(problem)


def those_that_work[Edit](edits: list[Edit], works: Callable[[list[Edit]], bool]) -> list[Edit]:
    """Usually all do, which takes one trial."""
    return edits if not edits or works(edits) else [edit for edit in edits if works([edit])]
