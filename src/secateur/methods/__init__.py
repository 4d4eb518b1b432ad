"""Pruning methods: short recipes over the engine."""

from secateur.errors import SecateurError
from secateur.methods.auto import Auto
from secateur.methods.base import Job, Method, Pruned

METHODS: dict[str, type[Method]] = {method.name: method for method in (Auto,)}


def method_named(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise SecateurError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]()


__all__ = ["METHODS", "Auto", "Job", "Method", "Pruned", "method_named"]
