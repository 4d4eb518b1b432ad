"""ONNX files, and what the runtimes that take them share."""

import io
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from secateur.backends.base import METADATA, TRACED_SIZE, Backend, Check, Executable, Function, Runner
from secateur.backends.flat import Flat, numbered
from secateur.data import Batch, tensors_in
from secateur.graph.record import record

Feed = dict[str, np.ndarray]
Session = Callable[[Feed], Sequence[np.ndarray]]
"""It passes over inputs that the graph does not use."""


class OnnxBackend(Backend):
    suffix = ".onnx"

    @abstractmethod
    def session(self, file: bytes, threads: int) -> Session: ...

    def export(self, flat: Flat, notes: str, check: Check | None) -> tuple[bytes, float]:
        """Tracing is ten times as quick as `torch.export`, but knows fewer operators and hides branches."""

        def by(exporter: Callable[[Flat, dict[str, Any]], Any]) -> tuple[bytes, float]:
            outputs = numbered("output", len(tensors_in(flat(*flat.inputs(TRACED_SIZE)))))
            proto = exporter(flat, {"input_names": flat.input_names(), "output_names": outputs})
            proto.metadata_props.add(key=METADATA, value=notes)
            file = proto.SerializeToString()
            return file, check(self.function(Executable(flat, file), torch.device("cpu"))) if check else 0.0

        if not record(flat, Batch(flat.inputs(TRACED_SIZE))).dynamic:
            with suppress(Exception):
                return by(_traced)
        return by(_captured)

    def has_written(self, path: Path) -> bool:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            notes = onnx.load_model_from_string(path.read_bytes()).metadata_props
        except DecodeError:
            return False
        return any(note.key == METADATA for note in notes)

    def function(self, executable: Executable, device: torch.device) -> Function:
        assert executable.file is not None
        session = self.session(executable.file, torch.get_num_threads())
        return lambda *inputs: tuple(map(torch.tensor, session(_feed(executable.flat, inputs))))

    def runner(self, executable: Executable, batch_size: int, device: torch.device, threads: int) -> Runner:
        assert executable.file is not None
        feed = _feed(executable.flat, executable.flat.inputs(batch_size))
        return partial(self.session(executable.file, threads), feed)


def _feed(flat: Flat, inputs: Sequence[torch.Tensor]) -> Feed:
    return {
        name: x.contiguous().numpy(force=True) for name, x in zip(flat.input_names(), inputs, strict=True)
    }


def _traced(flat: Flat, names: dict[str, Any]) -> Any:
    import onnx

    file, (axes,), inputs = io.BytesIO(), flat.batch_axes("batch"), flat.inputs(TRACED_SIZE)
    dynamic = {name: axis for name, axis in zip(names["input_names"], axes, strict=True) if axis}
    sizes = ([x.shape[:1] for x in tensors_in(flat(*flat.inputs(size)))] for size in (1, TRACED_SIZE))
    for name, *lengths in zip(names["output_names"], *sizes, strict=True):
        if lengths[0] != lengths[1]:
            dynamic[name] = {0: "batch" if lengths[0] == (1,) else f"{name}_rows"}
    # It always turns on a log, by which C++ code prints the whole graph on a failure.
    torch._C._jit_set_onnx_log_enabled(False)
    with patch("torch._C._jit_set_onnx_log_enabled"):
        torch.onnx.export(flat, inputs, file, dynamic_axes=dynamic, dynamo=False, **names)  # type: ignore[arg-type]
    return onnx.load_model_from_string(file.getvalue())


def _captured(flat: Flat, names: dict[str, Any]) -> Any:
    from onnxscript import optimizer

    program = torch.onnx.export(
        flat,
        flat.inputs(TRACED_SIZE),
        dynamic_shapes=flat.batch_axes("batch"),
        dynamo=True,
        verbose=False,
        optimize=False,  # its rewrites take the 1e-8 that guards a division for zero, and drop it
        **names,
    )
    assert program is not None
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of the user's source
    return proto
