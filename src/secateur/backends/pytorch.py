"""`torch.export` files, and eager PyTorch."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from secateur.backends.base import METADATA, TRACED_SIZE, Backend, Exported, Runner
from secateur.backends.flat import Flat
from secateur.data import Batch
from secateur.graph import Placement, plain_copy, set_mode
from secateur.precision import with_tf32_convolutions


class PyTorch(Backend):
    name, suffix, cpu_only = "torch", ".pt2", False

    def export(self, flat: Flat, notes: str) -> Exported:
        axes = flat.batch_axes(torch.export.Dim.DYNAMIC)
        program = torch.export.export(flat, flat.inputs(TRACED_SIZE), dynamic_shapes=axes)
        program.example_inputs = None  # they are the user's images
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        file = io.BytesIO()
        torch.export.save(program, file, extra_files={METADATA: notes})
        content = file.getvalue()
        return content, torch.export.load(io.BytesIO(content)).module()

    def has_written(self, path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(f"/extra/{METADATA}") for name in archive.namelist())
        except zipfile.BadZipFile:
            return False

    def runner(self, model: nn.Module, batch: Batch, device: torch.device, threads: int) -> Runner:
        model = set_mode(plain_copy(model).to(device), training=False)
        batch = batch.to(device, Placement.of(model).dtype)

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
