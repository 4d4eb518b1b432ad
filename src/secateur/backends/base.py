"""What Secateur needs of a runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from secateur.backends.flat import Flat
from secateur.errors import SecateurError

METADATA = "secateur.json"
TRACED_SIZE = 2  # torch.export takes a batch size of 1 for a constant
_LEAST_OPSET = 13  # the first with a scale for each channel

Runner = Callable[[], object]
Function = Callable[..., Any]
"""From tensors to tensors, as `Flat` is."""
Exporter = Callable[[Flat, "Form", str], bytes]
"""It gives a file for any batch size, with those notes under the key `METADATA`."""


@dataclass(frozen=True)
class Form:
    """Of a file."""

    growths: Sequence[tuple[int, int]] = ()
    """Those of an image's height and width that it is checked at. With none, only the batch size may vary."""
    opset: int | None = None
    exporter: Exporter | None = None
    """The one that has been seen to work."""

    @property
    def any_size(self) -> bool:
        return bool(self.growths)


@dataclass(frozen=True, eq=False)
class Executable:
    """A model in the form in which it is timed, scored and shipped."""

    flat: Flat
    file: bytes | None = None
    """None where the runtime runs the module itself."""
    precision: str = "float32"
    fault: str | None = None
    """Why it is not at the precision that was asked for."""
    form: Form = field(default_factory=Form)


class Backend(ABC):
    name: ClassVar[str]
    """Also that of the package."""
    suffix: ClassVar[str]
    """Of the files that it writes."""
    cpu_only: ClassVar[bool] = True
    runs_files: ClassVar[bool] = True
    precisions: ClassVar[tuple[str, ...]] = ("float32", "float16", "int8")

    @abstractmethod
    def exporters(self, flat: Flat) -> list[Exporter]:
        """In the order to try them."""

    @abstractmethod
    def reopened(self, flat: Flat, file: bytes) -> Function: ...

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


def require_opset(opset: int | None, backend: Backend) -> None:
    if opset is not None and not (backend.runs_files and type(opset) is int and opset >= _LEAST_OPSET):
        raise SecateurError(f"an opset is for ONNX files, and is a whole number from {_LEAST_OPSET}")
