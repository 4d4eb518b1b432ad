"""Progress of long loops. The library is silent until a front end installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Display = Callable[[Iterable[Any], str, int], Iterable[Any]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, which must have a length unless `total` is given."""
    display = _display.get()
    if display is None:
        return items
    return display(items, description, len(items) if total is None else total)  # type: ignore[arg-type]


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def working_on(description: str) -> Iterator[None]:
    """For a long step that has no parts to count."""
    for _ in track(range(1), description):
        yield
