"""From `name=value` flags to typed settings."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from secateur.cli import flags
from secateur.errors import SecateurError
from secateur.train import Training

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def configured[T](defaults: T, assignments: Iterable[str] | None, owner: str) -> T:
    hints = get_type_hints(type(defaults))
    known = [field.name for field in fields(defaults)]  # type: ignore[arg-type]
    changes = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise SecateurError(f"{owner}: write a setting as name=value, not {assignment!r}")
        if name not in known:
            raise SecateurError(f"{owner} has no setting {name!r}; it has {', '.join(known) or 'none'}")
        try:
            changes[name] = _parsed(text.strip(), hints[name])
        except ValueError, KeyError:
            kind = str(getattr(hints[name], "__name__", "") if not get_args(hints[name]) else hints[name])
            raise SecateurError(
                f"{owner}: {name} takes {kind.replace('typing.', '')}, not {text!r}"
            ) from None
    return replace(defaults, **changes)  # type: ignore[type-var]


def training_of(options: flags.Training, default_epochs: float) -> Training:
    epochs = default_epochs if options.epochs is None else options.epochs
    return configured(Training(epochs=epochs), options.training, "training")


def _parsed(text: str, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if NoneType in parts and text.lower() == "none":
            return None
        for part in parts[:-1]:
            with suppress(ValueError, KeyError):
                return _parsed(text, part)
        return _parsed(text, parts[-1])
    if origin is Literal:
        return {str(choice): choice for choice in parts}[text]
    if origin in (tuple, list):
        return origin(_parsed(item.strip(), parts[0]) for item in text.split(","))
    if origin is dict:
        pairs = (item.rpartition(":") for item in text.strip("{}").split(",") if item)
        return {key.strip(): _parsed(value, parts[1]) for key, _, value in pairs}
    if kind not in (bool, int, float, str):
        raise ValueError(kind)
    return _TRUTH[text.lower()] if kind is bool else kind(text)
