"""Checkpoints as people save them, read without running any code of theirs."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateur.checksum import read_checked
from secateur.errors import SecateurError
from secateur.models.legacy import load_legacy

Weights = dict[str, torch.Tensor]

# In order of preference, so a file that also has an averaged copy gives the weights that were trained.
_NESTS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights", "module")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_STEP_COUNTER = "num_batches_tracked"
# Training scripts save their arguments and best scores beside the weights.
_BOOKKEEPING = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{home}.{system}Path" for home in ("pathlib", "pathlib._local") for system in ("Posix", "Windows")),
)


class _Skipped:
    """Stands in for bookkeeping, so that none of its code runs."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def read_weights(path: str | Path) -> Weights:
    """The file's state dict, on the CPU, without the prefixes of DataParallel and torch.compile."""
    path = Path(path)
    if not path.is_file():
        raise SecateurError(f"{path}: no such weights file")
    found = _state_dict(_load(path), path)
    if found is None:
        raise SecateurError(f"{path}: holds no state dict")
    weights = {_COMPILED.sub("", key): tensor for key, tensor in found.items()}
    while all(key.startswith("module.") for key in weights):
        weights = _under("module.", weights)
    for key, tensor in weights.items():
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise SecateurError(f"{path}: {key} holds NaN or infinity")
    return weights


def aligned(weights: Weights, model: nn.Module) -> Weights:
    """The part of `weights` that is `model`'s, if a wrapper such as a LightningModule held it."""
    needed = {key for key in model.state_dict() if not key.endswith(_STEP_COUNTER)}
    if needed <= weights.keys():
        return weights
    longest = max(sorted(needed), key=len)
    prefixes = [key.removesuffix(longest) for key in weights if key.endswith(f".{longest}")]
    if len(prefixes) > 1:
        prefixes = [prefix for prefix in prefixes if prefix[:-1] in _NESTS]
    if len(prefixes) == 1:
        return _under(prefixes[0], weights)
    if all(key.startswith("module.") for key in needed):  # the model's own name, taken for a wrapper's
        return {f"module.{key}": tensor for key, tensor in weights.items()}
    return weights


def fill(model: nn.Module, weights: Weights, source: str) -> None:
    weights, own = aligned(weights, model), model.state_dict(keep_vars=True)
    # safetensors stores a tied tensor under only one of its names.
    by_tensor = {id(own[key]): tensor for key, tensor in weights.items() if key in own}
    weights = {key: by_tensor[id(tensor)] for key, tensor in own.items() if id(tensor) in by_tensor} | weights
    # A saved folder's weights also hold the buffers that a state dict leaves out.
    known = own.keys() | dict(model.named_buffers()).keys()
    problems = {
        "missing": [key for key in own if key not in weights and not key.endswith(_STEP_COUNTER)],
        "unexpected": [key for key in weights if key not in known and not key.endswith(_STEP_COUNTER)],
        "quantised": [
            key
            for key in own
            if key in weights and own[key].is_floating_point() and not weights[key].is_floating_point()
        ],
        "of another shape": [
            f"{key} is {list(weights[key].shape)}, not {list(tensor.shape)}"
            for key, tensor in own.items()
            if key in weights and not nn.parameter.is_lazy(tensor) and weights[key].shape != tensor.shape
        ],
    }
    if any(problems.values()):
        summary = "; ".join(
            f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys
        )
        raise SecateurError(f"{source}: the tensors do not fit the model: {summary}")
    complete = model.state_dict()  # it carries the layers' versions, which stop them renaming old keys
    complete.update({key: weights[key] for key in own if key in weights})
    model.load_state_dict(complete)


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return read_checked(path)
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"PK"):
                return load_legacy(file, dict.fromkeys(_BOOKKEEPING, _Skipped))
        stand_ins: list[Any] = [(_Skipped, name) for name in _BOOKKEEPING]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except SecateurError:
        raise
    except Exception as error:  # damaged files fail in many ways
        code = (
            re.search(r"GLOBAL ([\w.]+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        )
        if code or "TorchScript" in str(error):
            raise SecateurError(
                f"{path}: loading it would run code ({code[1] if code else 'TorchScript'}); if you trust it, "
                "load it in your own program and convert it with torch.save(model.state_dict(), 'weights.pt')"
            ) from error
        cause = (
            error.strerror if isinstance(error, OSError) and error.strerror else "damaged or another format"
        )
        raise SecateurError(f"{path}: not a readable PyTorch or safetensors file ({cause})") from error


def _state_dict(saved: Any, path: Path) -> Weights | None:
    if not isinstance(saved, Mapping) or not saved:
        return None
    if all(isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in saved.items()):
        return dict(saved)
    for key in _NESTS:
        if found := _state_dict(saved.get(key), path):
            return found
    nested = {
        key: found
        for key, value in saved.items()
        if isinstance(key, str) and (found := _state_dict(value, path))
    }
    if len(nested) > 1:
        raise SecateurError(f"{path}: holds several state dicts ({', '.join(nested)}); save one on its own")
    return next(iter(nested.values()), None)


def _under(prefix: str, weights: Weights) -> Weights:
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def differences(model: nn.Module, saved: Weights, options: dict[str, Any]) -> dict[str, int]:
    """The classes and input channels that `saved` was trained with, where they are not the model's."""
    changes, classes = {}, options.get("classes")
    for key, tensor in model.state_dict().items():
        ours, theirs = tensor.shape, saved.get(key, tensor).shape
        if ours == theirs or len(ours) != len(theirs):
            continue
        if len(ours) == 4 and (ours[1], theirs[1]) == (options.get("channels"), 1):
            changes["channels"] = 1
        # A detector has several outputs for each class.
        elif classes and len(ours) > 1 and ours[1:] == theirs[1:] and ours[0] % classes == 0:
            changes["classes"] = max(1, theirs[0] * classes // ours[0])
    return changes
