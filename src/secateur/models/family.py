"""What a source of models, such as timm, must answer."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from torch import nn

from secateur.errors import SecateurError
from secateur.models.origin import Origin
from secateur.models.weights import Weights


class Family(ABC):
    """One named model of a family. Constructing it checks the name, and touches no network."""

    prefix: ClassVar[str]
    options: ClassVar[frozenset[str]]

    def __init__(self, name: str) -> None:
        self.name = name
        self.spec = f"{self.prefix}:{name}"

    @abstractmethod
    def origin(self, weights: Weights | None) -> Origin:
        """The model as published, or the variant that `weights` belong to. It keeps the published classes."""

    @abstractmethod
    def architecture(self, options: dict[str, Any]) -> nn.Module:
        """The module with random weights, built offline."""

    @abstractmethod
    def published(self, channels: int | None) -> Weights:
        """Fetch the published weights."""

    @classmethod
    def likely_origins(cls, model: Any) -> Iterable[Origin]:
        """Of an instance of one of the library's classes. Each has yet to be tried."""
        return ()

    def adopt(self, weights: Weights, options: dict[str, Any]) -> Weights:
        """A user's weights, under the names that the architecture gives them."""
        return weights

    def _require_known(self, name: str, known: Collection[str]) -> None:
        if name not in known:
            close = difflib.get_close_matches(name, known)
            hint = f"; did you mean {' or '.join(close)}?" if close else ""
            raise SecateurError(f"{self.spec}: {self.prefix} has no '{name}'{hint}")
