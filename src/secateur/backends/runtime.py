"""Where a model runs."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import torch

from secateur.backends import timer
from secateur.backends.base import Backend, Executable, Runner, require_opset
from secateur.backends.flat import exporting
from secateur.backends.onnx_runtime import OnnxRuntime
from secateur.backends.openvino import OpenVino
from secateur.backends.pytorch import PyTorch
from secateur.backends.timing import Latency, benchmark
from secateur.errors import SecateurError

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (OnnxRuntime(), OpenVino(), PyTorch())}

_RUNNERS: WeakKeyDictionary[Executable, dict[Runtime, Runner]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Runtime:
    name: str = OnnxRuntime.name
    device: str | torch.device = "cpu"
    """Kept as text, so that a runtime can go into JSON."""
    batch_size: int = 1
    threads: int = 1
    _: KW_ONLY
    precision: str = "float32"
    measure: timer.Timer | None = field(default=None, hash=False)
    """Your own timer, for another device. The file is still scored here."""
    timeout: float = 600
    """The seconds that one call of `measure` may take."""
    opset: int | None = None
    """Of the ONNX file. By default, the exporter's own."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))
        if self.name not in BACKENDS:
            raise SecateurError(f"the runtime must be one of {', '.join(BACKENDS)}, not {self.name!r}")
        if not find_spec(self.name):
            raise SecateurError(f"{self.name} is not installed; run pip install 'secateur[{self.name}]'")
        if self.precision not in self.backend.precisions:
            choices = " or ".join(self.backend.precisions)
            raise SecateurError(f"the precision in {self.name} must be {choices}, not {self.precision!r}")
        if self.timer_name and not (self.backend.runs_files and self.timeout > 0):
            raise SecateurError("`measure` needs a runtime that takes ONNX files, and a positive timeout")
        if self.backend.cpu_only and torch.device(self.device).type != "cpu":
            raise SecateurError(
                f"{self.name} is timed on the CPU only; use the torch runtime on {self.device}"
            )
        require_opset(self.opset, self.backend)
        if min(self.batch_size, self.threads) < 1:
            raise SecateurError("a runtime's batch size and thread count must be at least 1")

    def __str__(self) -> str:
        if self.timer_name:
            return f"your timer {self.timer_name}"
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.name} on {self.device}, batch {self.batch_size}, {threads}"

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.name]

    @property
    def timer_name(self) -> str | None:
        return None if self.measure is None else timer.name_of(self.measure)

    @property
    def processor(self) -> str:
        if self.timer_name:
            return "your device"
        if torch.device(self.device).type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities()["cpu_name"])

    def to_json(self) -> dict[str, Any]:
        settings = {
            name: getattr(self, name) for name in ("name", "device", "batch_size", "threads", "precision")
        }
        return settings | {"measure": self.timer_name} | ({"opset": self.opset} if self.opset else {})

    def benchmark(self, executables: Sequence[Executable], seconds: float) -> list[Latency]:
        """Speed-ups are over the first."""
        if self.measure is not None:
            return timer.benchmark_files(
                self.measure, [x.file or b"" for x in executables], seconds, self.timeout
            )
        runners = list(map(self.runner, executables))
        with self.backend.timing(self.threads):
            return benchmark(runners, seconds)

    def runner(self, executable: Executable) -> Runner:
        """It is kept for as long as the executable is, since a baseline is timed again and again."""
        runners = _RUNNERS.setdefault(executable, {})
        if self not in runners:
            with exporting(executable.flat.model, self.name):
                runners[self] = self.backend.runner(
                    executable, self.batch_size, torch.device(self.device), self.threads
                )
        return runners[self]
