"""Digests of tensors, and safetensors files that carry their own."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch

from secateur.errors import SecateurError

_KEY = "secateur.sha256"


def digest(tensors: Iterable[torch.Tensor]) -> str:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return found.hexdigest()


def sealed(tensors: dict[str, torch.Tensor]) -> bytes:
    return safetensors.torch.save(tensors, {_KEY: _checksum(tensors)})


def read_checked(path: Path) -> dict[str, torch.Tensor]:
    """A file from elsewhere has no checksum, and is taken as it is."""
    with safetensors.safe_open(path, "pt") as file:
        tensors, stated = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
    if stated and _KEY in stated and stated[_KEY] != _checksum(tensors):
        raise SecateurError(f"{path}: damaged, as the weights do not match the checksum in the file")
    return tensors


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    return digest(tensors[name] for name in sorted(tensors))
