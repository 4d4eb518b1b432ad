"""Structured channel pruning for PyTorch."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from secateur.errors import BudgetError, SecateurError

if TYPE_CHECKING:
    from secateur import importance, methods, tasks
    from secateur.api.comparison import compare
    from secateur.api.inspection import inspect
    from secateur.api.models import build, export
    from secateur.api.pruning import prune
    from secateur.api.result import Result
    from secateur.api.sensitivity import sensitivity
    from secateur.backends import Runtime
    from secateur.storage import load
    from secateur.train import Training

# Imported on first use, so that `secateur --help` does not wait for PyTorch.
_HOMES = {
    "prune": "api.pruning",
    "compare": "api.comparison",
    "sensitivity": "api.sensitivity",
    "inspect": "api.inspection",
    "build": "api.models",
    "export": "api.models",
    "Result": "api.result",
    "Runtime": "backends",
    "Training": "train",
    "load": "storage",
}

_PACKAGES = ("importance", "methods", "tasks")
__all__ = ["BudgetError", "SecateurError", *_HOMES, *_PACKAGES]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"secateur.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'secateur' has no attribute {name!r}")
    return getattr(importlib.import_module(f"secateur.{_HOMES[name]}"), name)
