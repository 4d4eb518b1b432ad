"""ONNX and `torch.export` files, checked against PyTorch before they are written."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

from secateur.backends.base import Backend, Executable, Exporter, Form, Function, require_opset
from secateur.backends.flat import Flat, exporting
from secateur.backends.runtime import BACKENDS
from secateur.data import tensors_in
from secateur.distributed import rank
from secateur.errors import SecateurError
from secateur.graph import evaluating
from secateur.models import Origin
from secateur.progress import working_on
from secateur.storage import write_file
from secateur.storage.atomic import check_file

TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05}
"""The largest difference allowed, as a share of the output's largest magnitude."""

_CHECKED_SIZES = (1, 3)


def write_export(
    executable: Executable, notes: str, path: str | Path, force: bool, opset: int | None = None
) -> float:
    """Write a .onnx or .pt2 file for any batch size: the executable's own, if it is of that kind.

    Gives a new file's largest relative difference from PyTorch. Other ranks than 0 write nothing.
    """
    by_suffix = {backend.suffix: backend for backend in reversed(BACKENDS.values())}
    if (backend := by_suffix.get(Path(path).suffix.lower())) is None:
        raise SecateurError(f"{path}: an export's name must end in {' or '.join(sorted(by_suffix))}")
    if executable.file and executable.precision != "float32" and not backend.runs_files:
        raise SecateurError(f"{path}: the {executable.precision} graph is an ONNX file; name it so")
    require_opset(opset, backend)
    if rank() != 0:
        return torch.nan
    check_file(path, force, is_ours=backend.has_written)
    file, difference = executable.file, torch.nan
    if not (file and backend.runs_files):
        fresh, difference = exported(executable.flat, backend, notes, str(path), opset)
        file = fresh.file
    assert file is not None
    write_file(path, file, force, is_ours=backend.has_written)
    return difference


def notes_of(origin: Origin | None) -> str:
    saved = origin.to_json() if origin else {}
    task = {"task": saved["task"]} if "task" in saved else {}
    return json.dumps({key: saved.get(key) for key in ("preprocessing", "class_names")} | task)


def exported(
    flat: Flat, backend: Backend, notes: str, name: str, opset: int | None
) -> tuple[Executable, float]:
    """The freest file that agrees with PyTorch, and its largest relative difference."""
    with working_on("Exporting"), exporting(flat.model, name):
        if flat.example.listed:
            raise SecateurError("its input is a list, which has no batch axis")

        def attempt(exporter: Exporter, growths: Sequence[tuple[int, int]]) -> tuple[Executable, float]:
            reopened = backend.reopened(flat, file := exporter(flat, form := Form(growths, opset), notes))
            trials = [partial(flat.inputs, size) for size in _CHECKED_SIZES]
            trials += [partial(flat.grown, *growth) for growth in growths]
            difference = max(_checked(flat, reopened, inputs) for inputs in trials)
            return Executable(flat, file, flat.precision, form=replace(form, exporter=exporter)), difference

        *others, last = product(backend.exporters(flat), dict.fromkeys([tuple(flat.other_sizes()), ()]))
        for choice in others:
            with suppress(Exception):
                return attempt(*choice)
        return attempt(*last)


def exported_like(flat: Flat, other: Executable, notes: str) -> Executable:
    """Unchecked, for a model that differs from the other's only in its widths or its weights."""
    with working_on("Exporting"), exporting(flat.model, "ONNX"):
        file = other.form.exporter and other.form.exporter(flat, other.form, notes)
    return Executable(flat, file, flat.precision, form=other.form)


def _checked(flat: Flat, reopened: Function, inputs: Callable[[], Sequence[torch.Tensor]]) -> float:
    """The largest relative difference. Each side gets its own inputs to overwrite."""
    with evaluating(flat):
        expected, actual = tensors_in(flat(*inputs())), tensors_in(reopened(*inputs()))
    size = len(inputs()[0])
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
