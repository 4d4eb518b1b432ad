"""ONNX and `torch.export` files, checked against PyTorch before they are written."""

import json
from pathlib import Path

import torch

from secateur.backends.base import Backend, Executable, Function
from secateur.backends.flat import Flat, exporting
from secateur.backends.runtime import BACKENDS
from secateur.data import tensors_in
from secateur.distributed import rank
from secateur.errors import SecateurError
from secateur.models import Origin
from secateur.storage import write_file
from secateur.storage.atomic import check_file

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05}
"""The largest difference allowed, as a share of the output's largest magnitude."""

_CHECKED_SIZES = (1, 3)


def write_export(executable: Executable, notes: str, path: str | Path, force: bool) -> float:
    """Write a .onnx or .pt2 file for any batch size: the executable's own, if it is of that kind.

    Gives a new file's largest relative difference from PyTorch. Other ranks than 0 write nothing.
    """
    by_suffix = {backend.suffix: backend for backend in reversed(BACKENDS.values())}
    if (backend := by_suffix.get(Path(path).suffix.lower())) is None:
        raise SecateurError(f"{path}: an export's name must end in {' or '.join(sorted(by_suffix))}")
    if executable.file and executable.precision != "float32" and not backend.runs_files:
        raise SecateurError(f"{path}: the {executable.precision} graph is an ONNX file; name it so")
    if rank() != 0:
        return torch.nan
    check_file(path, force, is_ours=backend.has_written)
    file, difference = executable.file, torch.nan
    if not (file and backend.runs_files):
        file, difference = exported(executable.flat, backend, notes, str(path))
    write_file(path, file, force, is_ours=backend.has_written)
    return difference


def notes_of(origin: Origin | None) -> str:
    saved = origin.to_json() if origin else {}
    return json.dumps({key: saved.get(key) for key in ("preprocessing", "class_names")})


def exported(
    flat: Flat, backend: Backend, notes: str, name: str, *, checks: bool = True
) -> tuple[bytes, float]:
    """The file, and its largest relative difference from PyTorch."""

    def check(reopened: Function) -> float:
        return max(_checked(flat, reopened, size) for size in _CHECKED_SIZES)

    with exporting(flat.model, name), torch.no_grad():
        if flat.example.listed:
            raise SecateurError("its input is a list, which has no batch axis")
        return backend.export(flat, notes, check if checks else None)


def _checked(flat: Flat, reopened: Function, size: int) -> float:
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
    if not worst <= TOLERANCES[flat.dtype]:  # NaN fails too
        raise SecateurError(f"its outputs differ from PyTorch's by {worst:.2%} at batch size {size}")
    return worst
