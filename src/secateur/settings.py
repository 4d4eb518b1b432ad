"""Checks on a dataclass of settings."""

import math
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, ClassVar, get_args

from secateur.errors import SecateurError

_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number of 0 or more",
    float: "a number of 0 or more",
}


class Settings:
    """Numbers and switches are checked by their annotations."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value, (kind, *_) = getattr(self, field.name), get_args(field.type) or [field.type]
            if kind in _KINDS and (value is not None or field.default is not None):
                is_kind = isinstance(value, {int: Integral, float: Real}.get(kind, bool)) and (
                    kind is bool
                ) == isinstance(value, bool)
                self.require(field.name, is_kind and 0 <= value < math.inf, _KINDS[kind])

    def require(self, setting: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SecateurError(f"{self.name}: {setting} must be {wanted}, not {getattr(self, setting)!r}")
