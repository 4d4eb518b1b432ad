"""What Secateur needs of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from secateur.backends.flat import Flat
from secateur.data import Batch

METADATA = "secateur.json"
TRACED_SIZE = 2  # torch.export takes a batch size of 1 for a constant

Runner = Callable[[], object]
Exported = tuple[bytes, Callable[..., Any]]
"""A file's content, and the model read back from it."""


class Backend(ABC):
    name: ClassVar[str]
    """Also that of the package."""
    suffix: ClassVar[str]
    """Of the files that it writes."""
    cpu_only: ClassVar[bool] = True

    @abstractmethod
    def export(self, flat: Flat, notes: str) -> Exported:
        """For any batch size, with `notes` under the key `METADATA`."""

    @abstractmethod
    def has_written(self, path: Path) -> bool:
        """Whether this file is an earlier export."""

    @abstractmethod
    def runner(self, model: nn.Module, batch: Batch, device: torch.device, threads: int) -> Runner:
        """One forward pass of a copy of `model`, which returns when the device has finished."""

    def timing(self, threads: int) -> AbstractContextManager[None]:
        """Settings that are too slow to make in each timed call."""
        return nullcontext()
