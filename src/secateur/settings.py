"""Checks on a dataclass of settings."""

import math
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, ClassVar, get_args

from secateur.errors import SecateurError

_KINDS: dict[Any, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number of 0 or more"),
    float: (Real, "a number of 0 or more"),
}


class Settings:
    """Numbers and switches are checked by their annotations."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value, (kind, *_) = getattr(self, field.name), get_args(field.type) or [field.type]
            if kind in _KINDS and (value is not None or field.default is not None):
                accepted, wanted = _KINDS[kind]
                is_kind = isinstance(value, accepted) and (kind is bool) == isinstance(value, bool)
                self.require(field.name, is_kind and 0 <= value < math.inf, wanted)

    def require(self, setting: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise SecateurError(f"{self.name}: {setting} must be {wanted}, not {getattr(self, setting)!r}")
