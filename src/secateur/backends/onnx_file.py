"""ONNX files, and what the runtimes that take them share."""

import io
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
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
from secateur.backends.flat import Flat
from secateur.data import Batch, tensors_in
from secateur.errors import SecateurError
from secateur.graph import evaluating
from secateur.graph.record import record
from secateur.wording import numbered

Feed = dict[str, np.ndarray]
Session = Callable[[Feed], Sequence[np.ndarray]]
"""It passes over inputs that the graph does not use."""

_SIDES = "height", "width"


class OnnxBackend(Backend):
    suffix = ".onnx"

    @abstractmethod
    def session(self, file: bytes, threads: int) -> Session: ...

    def exporters(self, flat: Flat) -> list[Exporter]:
        """Tracing is ten times as quick as `torch.export`, but knows fewer operators and hides branches."""
        is_dynamic = record(flat, Batch(flat.inputs(TRACED_SIZE))).dynamic
        return [partial(_exported, by) for by in ([_captured] if is_dynamic else [_traced, _captured])]

    def reopened(self, flat: Flat, file: bytes) -> Function:
        return self.function(Executable(flat, file), torch.device("cpu"))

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


def _exported(by: Callable[..., Any], flat: Flat, form: Form, notes: str) -> bytes:
    outputs = numbered("output", len(_shapes(flat, flat.inputs(TRACED_SIZE))))
    with evaluating(flat):
        proto = by(flat, form, input_names=flat.input_names(), output_names=outputs, opset_version=form.opset)
    (opset,) = (x.version for x in proto.opset_import if not x.domain)
    if form.opset not in (None, opset):  # a failed conversion is only logged
        raise SecateurError(f"it needs opset {opset}, not {form.opset}")
    proto.metadata_props.add(key=METADATA, value=notes)
    return proto.SerializeToString()


def _traced(flat: Flat, form: Form, **names: Any) -> Any:
    import onnx

    file, inputs = io.BytesIO(), flat.inputs(TRACED_SIZE)
    axes = flat.axes("batch", _SIDES if form.any_size else None)
    dynamic = {name: axis for name, axis in zip(names["input_names"], axes, strict=True) if axis}
    shapes = [_shapes(flat, x) for x in (flat.inputs(1), inputs, *(flat.grown(*x) for x in form.growths[:1]))]
    for name, *own in zip(names["output_names"], *shapes, strict=True):
        varied = (dim for dim, sizes in enumerate(zip(*own, strict=True)) if len(set(sizes)) > 1)
        dynamic[name] = {dim: "batch" if (dim, own[0][dim]) == (0, 1) else f"{name}_{dim}" for dim in varied}
    # It always turns on a log, by which C++ code prints the whole graph on a failure.
    torch._C._jit_set_onnx_log_enabled(False)
    with patch("torch._C._jit_set_onnx_log_enabled"), _WithoutUnflatten():
        torch.onnx.export(flat, inputs, file, dynamic_axes=dynamic, dynamo=False, **names)  # type: ignore[arg-type]
    return onnx.load_model_from_string(file.getvalue())


class _WithoutUnflatten(torch.overrides.TorchFunctionMode):
    """The tracing exporter infers wrong sizes after one, and may then divide by zero, which is fatal."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_unflattened if func in (torch.unflatten, torch.Tensor.unflatten) else func)(
            *args, **kwargs or {}
        )


def _unflattened(input: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    return input.reshape(*input.shape[: dim % input.ndim], *sizes, *input.shape[dim % input.ndim + 1 :])


def _shapes(flat: Flat, inputs: Sequence[torch.Tensor]) -> list[torch.Size]:
    with evaluating(flat):  # a grid that this pass cached would go into the file as a constant
        return [x.shape for x in tensors_in(flat(*(x.clone() for x in inputs)))]


def _captured(flat: Flat, form: Form, **names: Any) -> Any:
    from onnxscript import optimizer

    program = torch.onnx.export(
        flat,
        flat.inputs(TRACED_SIZE),
        dynamic_shapes=(tuple(flat.axes("batch", _SIDES if form.any_size else None)),),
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
