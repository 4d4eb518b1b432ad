"""A model as a folder: its weights, and the plan that gives the architecture their shapes."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch
from torch import nn

from secateur.checksum import read_checked, sealed
from secateur.distributed import rank
from secateur.errors import SecateurError
from secateur.graph import named_tensors, plain_copy, set_mode
from secateur.graph.plain import made_plain
from secateur.models import host_of, rebuild_blank
from secateur.storage.atomic import finished, write_folder
from secateur.storage.lineage import Lineage, lineage_of, set_lineage

PLAN = "plan.json"
WEIGHTS = "weights.safetensors"
EXPORT = "model.onnx"
MAX_PLAN_BYTES = 32 * 2**20


def save(
    model: nn.Module,
    folder: str | Path,
    *,
    extras: Mapping[str, str | bytes] | None = None,
    force: bool = False,
) -> None:
    """Write the weights, the plan and the files in `extras`, all or none. Only rank 0 writes."""
    if rank() != 0:
        return
    lineage, model = lineage_of(model), (host := host_of(model)).network
    extras = {**(extras or {}), **host.files(), **(lineage.origin.files() if lineage.origin else {})}
    plan = json.dumps(lineage.to_json(), separators=(",", ":")) + "\n"
    _require_small(Path(folder, PLAN), len(plan))
    _require_numbers(named_tensors(model), f"cannot save {folder}")
    write_folder(folder, {**extras, WEIGHTS: weights_file(model), PLAN: plan}, force)


def weights_file(model: nn.Module) -> bytes:
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()  # safetensors refuses views of one storage
        for name, tensor in named_tensors(plain_copy(model)).items()
    }
    return sealed(tensors)


def load(folder: str | Path, model: nn.Module | None = None) -> nn.Module:
    """The saved model, in eval mode.

    `model` is a full-size instance, for an architecture that Secateur cannot build. It is left as it was.
    """
    lineage, host = read_lineage(folder), host_of(model)
    result = _full_size(folder, lineage, host.network)
    try:
        for plan in lineage.plans:
            result = plan.apply(result, share_uncut=True)
    except SecateurError as error:
        raise SecateurError(f"{folder}: {error}") from error
    _fill(result, finished(folder) / WEIGHTS)
    set_lineage(result, lineage)
    return host.around(set_mode(result, training=False), lineage.resize.size)


def read_lineage(folder: str | Path) -> Lineage:
    path = finished(folder) / PLAN
    if not path.is_file():
        cause = f"not a saved model, as it has no {PLAN}" if path.parent.exists() else "no such folder"
        raise SecateurError(f"{folder}: {cause}")
    _require_small(path, path.stat().st_size)
    try:
        return Lineage.from_json(json.loads(path.read_bytes()))
    except SecateurError as error:
        raise SecateurError(f"{path}: {error}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise SecateurError(f"{path}: not readable as JSON ({error})") from error


def _full_size(folder: str | Path, lineage: Lineage, model: nn.Module | None) -> nn.Module:
    if model is not None:
        if not isinstance(model, nn.Module):
            raise SecateurError(f"model must be an instance of torch.nn.Module, not {model!r:.60}")
        if lineage_of(model).plans:
            raise SecateurError(f"{folder}: the model passed is already pruned; pass a full-size one")
        return plain_copy(model)
    if lineage.origin is None:
        raise SecateurError(f"{folder}: holds a model of your own class; pass a fresh instance as model=")
    return made_plain(rebuild_blank(lineage.origin))


def _fill(model: nn.Module, path: Path) -> None:
    try:
        saved = read_checked(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise SecateurError(f"{path}: missing or damaged ({error})") from error
    _require_numbers(saved, str(path))
    own = named_tensors(model)
    fitting = {name for name in own.keys() & saved.keys() if _form(own[name]) == _form(saved[name])}
    if misfits := sorted((own.keys() | saved.keys()) - fitting - _caches(model)):
        name = misfits[0]
        raise SecateurError(
            f"{path}: {len(misfits)} tensors do not fit {type(model).__name__}; "
            f"{name} is {_form(saved.get(name))} in the file and {_form(own.get(name))} in the model"
        )
    for name in fitting:  # unlike load_state_dict, this keeps the file's dtypes without breaking ties
        own[name].data = saved[name].to(own[name].device, copy=True)


def _form(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{'float' if tensor.is_floating_point() else tensor.dtype} {list(tensor.shape)}"


def _caches(model: nn.Module) -> set[str]:
    """Non-persistent buffers. `forward` may create or resize them, so a fresh model's need not match."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in module._non_persistent_buffers_set
    }


def _require_numbers(tensors: dict[str, torch.Tensor], source: str) -> None:
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise SecateurError(f"{source}: {name} holds NaN")


def _require_small(path: Path, size: int) -> None:
    if size > MAX_PLAN_BYTES:
        raise SecateurError(f"{path}: a plan may be at most {MAX_PLAN_BYTES // 2**20} MiB")
