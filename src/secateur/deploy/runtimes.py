"""Where a model runs, and one forward pass there that is ready to be timed."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn

from secateur.data import Batch
from secateur.deploy.flat import Flat, exporting, resized
from secateur.deploy.onnx_model import open_session
from secateur.errors import SecateurError
from secateur.graph.modes import set_mode
from secateur.graph.plain import plain_copy
from secateur.precision import with_tf32_convolutions

Runner = Callable[[], object]


@dataclass(frozen=True)
class Runtime:
    name: Literal["onnxruntime", "torch"] = "onnxruntime"
    device: str | torch.device = "cpu"
    """Kept as text, so that a runtime can go into JSON."""
    batch_size: int = 1
    threads: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))
        if self.name not in ("onnxruntime", "torch"):
            raise SecateurError(f"the runtime must be onnxruntime or torch, not {self.name!r}")
        if self.name == "onnxruntime" and torch.device(self.device).type != "cpu":
            raise SecateurError(
                f"onnxruntime is timed on the CPU only; use the torch runtime on {self.device}"
            )
        if min(self.batch_size, self.threads) < 1:
            raise SecateurError("a runtime's batch size and thread count must be at least 1")

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"{self.name} on {self.device}, batch {self.batch_size}, {threads}"


def processor_name(runtime: Runtime) -> str:
    if torch.device(runtime.device).type == "cuda":
        return torch.cuda.get_device_name(runtime.device)
    return str(torch.cpu.get_capabilities()["cpu_name"])


def runner(model: nn.Module, example: Batch, runtime: Runtime) -> Runner:
    """One forward pass of a copy of `model`, which returns when the device has finished.

    Raises SecateurError if ONNX Runtime cannot run the model.
    """
    if runtime.name == "torch":
        return TorchRunner(model, example, runtime)
    with exporting(model, "ONNX"), torch.no_grad():
        flat, file = Flat(model, example), io.BytesIO()
        inputs, names = flat.inputs(runtime.batch_size), flat.input_names()
        # The TorchScript exporter is several times as quick, and ONNX Runtime folds the constants itself.
        torch.onnx.export(flat, inputs, file, input_names=names, dynamo=False, do_constant_folding=False)  # type: ignore[arg-type]
        session = open_session(file.getvalue(), runtime.threads)
        feed = {node.name: inputs[names.index(node.name)].numpy(force=True) for node in session.get_inputs()}
        run = partial(session.run, None, feed)
        run()
    return run


class TorchRunner:
    def __init__(self, model: nn.Module, example: Batch, runtime: Runtime) -> None:
        self.threads = runtime.threads
        self._device = torch.device(runtime.device)
        self._model = set_mode(plain_copy(model).to(self._device), training=False)
        dtype = next((p.dtype for p in self._model.parameters() if p.is_floating_point()), torch.float32)
        self._batch = resized(example, runtime.batch_size).to(self._device, dtype)

    def __call__(self) -> object:
        with torch_threads(self.threads), with_tf32_convolutions(), torch.inference_mode():
            output = self._batch.run(self._model)
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return output


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:  # setting it, even to the same, empties oneDNN's cache of kernels
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
