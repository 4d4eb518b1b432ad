"""A library's own wrapper round a network, with what it takes to get a pruned one back in."""

from importlib import import_module
from typing import Any

from torch import nn

from secateur.models.origin import Origin


class Host:
    """An ordinary module needs nothing."""

    def __init__(self, model: Any) -> None:
        self.network = model

    def origin(self) -> Origin | None:
        return None

    def prepare(self, working: nn.Module) -> nn.Module:
        """In place: make a copy of the network give what it would once deployed."""
        return working

    def idle(self) -> list[str]:
        """Submodules whose results that leaves out, but which the library still needs."""
        return []

    def around(self, pruned: nn.Module, size: tuple[int, int] | None) -> nn.Module:
        """Of the kind that the user gave. `size` is that of its input, if known."""
        return pruned

    def files(self) -> dict[str, bytes]:
        """For a saved folder, so that the library can open it."""
        return {}


def host_of(model: Any) -> Host:
    """Ultralytics is AGPL, so it is never imported for a model that is not its own."""
    if any(
        kind.__module__.startswith(("ultralytics.engine.", "ultralytics.nn.tasks"))
        for kind in type(model).__mro__
    ):
        return import_module("secateur.models.from_ultralytics").Ultralytics(model)
    return Host(model)
