"""The whole numbers that a module keeps, some of which repeat a width: `num_heads`, or a list of splits."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from secateur.errors import SecateurError

Keys = tuple[str | int, ...]

_OWN = frozenset(vars(nn.Module()))
_LONGEST = 64
_DEEPEST = 3


class Attribute(NamedTuple):
    module: str
    keys: Keys
    """Its name, and then its place in any lists and mappings."""


Widths = Mapping[Attribute, int]


def numbers_of(module: nn.Module) -> dict[Keys, int]:
    """Those of torch.nn's own layers follow from their tensors, and are left out."""
    if type(module).__module__.startswith("torch.nn.") or isinstance(module, nn.MultiheadAttention):
        return {}
    own = {
        name: x for name, x in vars(module).items() if name not in _OWN and not name.startswith("_secateur")
    }
    return {keys: number for name, x in own.items() for keys, number in _numbers(x, (name,))}


def _numbers(value: Any, keys: Keys) -> Iterator[tuple[Keys, int]]:
    if type(value) is int and value > 1:
        yield keys, value
    elif type(value) in (list, tuple, dict) and len(value) <= _LONGEST and len(keys) < _DEEPEST:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(key) in (str, int):
                yield from _numbers(item, (*keys, key))


def rewrite(model: nn.Module, widths: Widths) -> None:
    """In place. A plan may come from a file, so it can only make a number smaller."""
    modules = dict(model.named_modules())
    for (name, keys), width in widths.items():
        if name not in modules or numbers_of(modules[name]).get(keys, 0) < width:
            place = ".".join(map(str, (name, *keys))).lstrip(".")
            raise SecateurError(
                f"the plan sets {place} to {width}, which does not fit {type(model).__name__}"
            )
        vars(modules[name]).update(_replaced(vars(modules[name]), keys, width))


def _replaced(holder: Any, keys: Keys, width: int) -> Any:
    """A copy, since modules may share a list and not its widths."""
    if not keys:
        return width
    changed: Any = dict(holder) if type(holder) is dict else list(holder)
    changed[keys[0]] = _replaced(holder[keys[0]], keys[1:], width)
    return type(holder)(changed)
