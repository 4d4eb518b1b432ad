"""Where a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from secateur.backends.base import Backend, Runner
from secateur.backends.flat import resized
from secateur.backends.onnx_runtime import OnnxRuntime
from secateur.backends.pytorch import PyTorch
from secateur.backends.timing import Latency, benchmark
from secateur.data import Batch
from secateur.errors import SecateurError

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (OnnxRuntime(), PyTorch())}


@dataclass(frozen=True)
class Runtime:
    name: str = OnnxRuntime.name
    device: str | torch.device = "cpu"
    """Kept as text, so that a runtime can go into JSON."""
    batch_size: int = 1
    threads: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))
        if self.name not in BACKENDS:
            raise SecateurError(f"the runtime must be {' or '.join(BACKENDS)}, not {self.name!r}")
        if self.backend.cpu_only and torch.device(self.device).type != "cpu":
            raise SecateurError(
                f"{self.name} is timed on the CPU only; use the torch runtime on {self.device}"
            )
        if min(self.batch_size, self.threads) < 1:
            raise SecateurError("a runtime's batch size and thread count must be at least 1")

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.name} on {self.device}, batch {self.batch_size}, {threads}"

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.name]

    @property
    def processor(self) -> str:
        if torch.device(self.device).type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities()["cpu_name"])

    def runner(self, model: nn.Module, example: Batch) -> Runner:
        """Raises SecateurError if the backend cannot run the model."""
        batch = resized(example, self.batch_size)
        return self.backend.runner(model, batch, torch.device(self.device), self.threads)

    def benchmark(self, runners: Sequence[Runner], seconds: float) -> list[Latency]:
        with self.backend.timing(self.threads):
            return benchmark(runners, seconds)
