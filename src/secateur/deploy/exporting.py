"""ONNX and `torch.export` files, checked against PyTorch before they are written."""

import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur.data import Batch, tensors_in
from secateur.deploy.flat import Flat, exporting, is_batched, numbered, takes_list
from secateur.deploy.onnx_model import METADATA, OnnxModel
from secateur.distributed import rank
from secateur.errors import SecateurError
from secateur.images.preprocessing import Preprocessing
from secateur.storage.atomic import check_file, write_file

TOLERANCE = 1e-3
"""The largest difference allowed, as a share of the output's largest magnitude."""

_TRACED_SIZE = 2  # torch.export takes a size of 1 for a constant
_CHECKED_SIZES = (1, 3)

Exported = tuple[bytes, Callable[..., Any]]
"""A file's content, and the model read back from it."""


def export(
    model: nn.Module,
    example: Batch,
    path: str | Path,
    *,
    preprocessing: Preprocessing | None = None,
    class_names: list[str] | None = None,
    force: bool = False,
) -> float:
    """Write a .onnx or .pt2 file for any batch size, and return its largest relative difference from PyTorch.

    Other ranks than 0 write nothing, and return NaN.
    """
    convert = _converter(path)
    if rank() != 0:
        return torch.nan
    check_file(path, force, is_ours=_is_export)
    notes = {"preprocessing": preprocessing and preprocessing.to_json(), "class_names": class_names}
    with exporting(model, str(path)), torch.no_grad():
        if takes_list(example):
            raise SecateurError("its input is a list, which has no batch axis")
        flat = Flat(model, example)
        content, reopened = convert(flat, json.dumps(notes))
        difference = max(_checked(flat, reopened, size) for size in _CHECKED_SIZES)
    write_file(path, content, force, is_ours=_is_export)
    return difference


def _converter(path: str | Path) -> Callable[[Flat, str], Exported]:
    converters = {".onnx": _to_onnx, ".pt2": _to_pt2}
    if (suffix := Path(path).suffix.lower()) not in converters:
        raise SecateurError(f"{path}: an export's name must end in {' or '.join(converters)}")
    return converters[suffix]


def _to_onnx(flat: Flat, notes: str) -> Exported:
    from onnxscript import optimizer

    inputs = flat.inputs(_TRACED_SIZE)
    program = torch.onnx.export(
        flat,
        inputs,
        input_names=flat.input_names(),
        output_names=numbered("output", len(tensors_in(flat(*inputs)))),
        dynamic_shapes=_batch_axes(flat, "batch"),
        dynamo=True,
        verbose=False,
        optimize=False,  # its rewrites take the 1e-8 that guards a division for zero, and drop it
    )
    assert program is not None
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of the user's source
    proto.metadata_props.add(key=METADATA, value=notes)
    content = proto.SerializeToString()
    return content, OnnxModel(content)


def _to_pt2(flat: Flat, notes: str) -> Exported:
    axes = _batch_axes(flat, torch.export.Dim.DYNAMIC)
    program = torch.export.export(flat, flat.inputs(_TRACED_SIZE), dynamic_shapes=axes)
    program.example_inputs = None  # they are the user's images
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={METADATA: notes})
    content = file.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


def _batch_axes(flat: Flat, axis: Any) -> tuple[Any, ...]:
    return (tuple({0: axis} if is_batched(x, flat.example) else None for x in flat.example.inputs),)


def _checked(flat: Flat, reopened: Callable[..., Any], size: int) -> float:
    """The largest relative difference at this batch size. Each side gets its own inputs to overwrite."""
    expected, actual = tensors_in(flat(*flat.inputs(size))), tensors_in(reopened(*flat.inputs(size)))
    if [x.shape for x in expected] != [x.shape for x in actual]:
        raise SecateurError(f"its outputs have other shapes than PyTorch's at batch size {size}")
    differences = [
        (got.double() - want.double()).abs().max() / want.double().abs().max().clamp(min=1e-6)
        for want, got in zip(expected, actual, strict=True)
        if want.numel()
    ]
    worst = torch.stack(differences).max().item()
    if not worst <= TOLERANCE:  # NaN fails too
        raise SecateurError(f"its outputs differ from PyTorch's by {worst:.2%} at batch size {size}")
    return worst


def _is_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        if path.suffix.lower() == ".onnx":
            proto = onnx.load_model_from_string(path.read_bytes())
            return any(entry.key == METADATA for entry in proto.metadata_props)
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{METADATA}") for name in archive.namelist())
    except (DecodeError, zipfile.BadZipFile):
        return False
