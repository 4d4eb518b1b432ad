"""`torch.export` files, and eager PyTorch."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from secateur.backends.base import (
    METADATA,
    TRACED_SIZE,
    Backend,
    Executable,
    Exporter,
    Form,
    Function,
    Runner,
)
from secateur.backends.flat import Flat, resized
from secateur.graph import copy_of
from secateur.precision import with_tf32_convolutions


class PyTorch(Backend):
    name, suffix, cpu_only, runs_files = "torch", ".pt2", False, False
    precisions = "float32", "float16"

    def exporters(self, flat: Flat) -> list[Exporter]:
        return [_captured]

    def reopened(self, flat: Flat, file: bytes) -> Function:
        return torch.export.load(io.BytesIO(file)).module()

    def has_written(self, path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(f"/extra/{METADATA}") for name in archive.namelist())
        except zipfile.BadZipFile:
            return False

    def function(self, executable: Executable, device: torch.device) -> Function:
        flat = copy_of(executable.flat).to(device)
        return lambda *inputs: flat(*(x.to(device) for x in inputs))

    def runner(self, executable: Executable, batch_size: int, device: torch.device, threads: int) -> Runner:
        model = copy_of(executable.flat.model).to(device)
        batch = resized(executable.flat.example, batch_size).to(device, executable.flat.dtype)

        def run() -> object:
            with self.timing(threads), with_tf32_convolutions(), torch.inference_mode():
                output = batch.run(model)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            return output

        return run

    @contextmanager
    def timing(self, threads: int) -> Iterator[None]:
        before = torch.get_num_threads()
        if threads == before:  # setting it, even to the same, empties oneDNN's cache of kernels
            yield
            return
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _captured(flat: Flat, form: Form, notes: str) -> bytes:
    varies = torch.export.Dim.DYNAMIC
    axes = tuple(flat.axes(varies, (varies, varies) if form.any_size else None))
    program = torch.export.export(flat, flat.inputs(TRACED_SIZE), dynamic_shapes=(axes,))
    program.example_inputs = None  # they are the user's images
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO(), extra_files={METADATA: notes})
    return file.getvalue()
