"""What Secateur needs of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from secateur.backends.flat import Flat

METADATA = "secateur.json"
TRACED_SIZE = 2  # torch.export takes a batch size of 1 for a constant

Runner = Callable[[], object]
Function = Callable[..., Any]
"""From tensors to tensors, as `Flat` is."""
Check = Callable[[Function], float]
"""It gives an export's difference from PyTorch, or raises if that is too large."""


@dataclass(frozen=True, eq=False)
class Executable:
    """A model in the form in which it is timed, scored and shipped."""

    flat: Flat
    file: bytes | None = None
    """None where the runtime runs the module itself."""
    precision: str = "float32"
    fault: str | None = None
    """Why it is not at the precision that was asked for."""


class Backend(ABC):
    name: ClassVar[str]
    """Also that of the package."""
    suffix: ClassVar[str]
    """Of the files that it writes."""
    cpu_only: ClassVar[bool] = True
    runs_files: ClassVar[bool] = True
    precisions: ClassVar[tuple[str, ...]] = ("float32", "float16", "int8")

    @abstractmethod
    def export(self, flat: Flat, notes: str, check: Check | None) -> tuple[bytes, float]:
        """A file for any batch size, with `notes` under the key `METADATA`, and what `check` gave."""

    @abstractmethod
    def has_written(self, path: Path) -> bool:
        """Whether this file is an earlier export."""

    @abstractmethod
    def function(self, executable: Executable, device: torch.device) -> Function:
        """For scoring, on all threads."""

    @abstractmethod
    def runner(self, executable: Executable, batch_size: int, device: torch.device, threads: int) -> Runner:
        """One forward pass, which returns when the device has finished."""

    def timing(self, threads: int) -> AbstractContextManager[None]:
        """Settings that are too slow to make in each timed call."""
        return nullcontext()
