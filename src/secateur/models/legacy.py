"""Checkpoints from before PyTorch 1.6, which `torch.load` opens only by running their code.

Such a file is five pickles (a magic number, a version, the system, the object and its storages' keys) and
then each storage's length and bytes. The pickles here build plain records alone, and tensors come after them.
"""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from math import prod
from typing import IO, Any, NamedTuple

import torch

_DTYPES = {
    f"{name}Storage": getattr(torch, name.lower())
    for name in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
} | {"CharStorage": torch.int8, "ByteStorage": torch.uint8}


class _View(NamedTuple):
    key: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle.Unpickler):
    def __init__(
        self, file: IO[bytes], stand_ins: Mapping[str, type], dtypes: dict[str, torch.dtype]
    ) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 wrote NumPy's bytes as text
        self._stand_ins, self._dtypes = stand_ins, dtypes

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _DTYPES:
            return name
        known = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor": lambda *fields: _View(*fields),
            "torch._utils._rebuild_tensor_v2": lambda *fields: _View(*fields[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
            **dict.fromkeys(
                ("_codecs.encode", "torch.Size", "torch.device", "__builtin__.set"), lambda *_: None
            ),
            **self._stand_ins,
        }
        if f"{module}.{name}" not in known:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return known[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> str:
        _, kind, key, _, _, view = identity
        if view is not None:
            raise ValueError("a view of a storage")
        self._dtypes[key] = _DTYPES[kind]
        return key


def load_legacy(file: IO[bytes], stand_ins: Mapping[str, type]) -> Any:
    """`stand_ins` has a harmless class for each other name that the file may use."""
    dtypes: dict[str, torch.dtype] = {}
    magic, _, _, saved, keys = (_Reader(file, stand_ins, dtypes).load() for _ in range(5))
    if magic != torch.serialization.MAGIC_NUMBER:
        raise ValueError("not a checkpoint")
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if len(content := bytearray(file.read(size))) < size:
            raise EOFError
        storages[key] = torch.frombuffer(content, dtype=dtypes[key]) if size else torch.empty(0)

    def filled(value: Any) -> Any:
        if isinstance(value, _View):
            if prod(value.shape) > len(storages[value.key]):
                raise ValueError("a tensor is larger than its storage")
            return storages[value.key].as_strided(value.shape, value.strides, value.start)
        return {key: filled(item) for key, item in dict.items(value)} if isinstance(value, dict) else value

    return filled(saved)
