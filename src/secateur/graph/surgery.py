"""Apply a cut to a module. This is the only code that changes a shape."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from secateur.errors import SecateurError

Indices = list[int] | list[list[int]]


@dataclass(frozen=True)
class Cut:
    tensors: dict[str, dict[int, Indices]] = field(default_factory=dict)
    """The kept indices of each parameter or buffer, by dimension.

    A grouped convolution keeps other inputs in each of its groups, so its dimension 1 has a list for each.
    """
    blocks: list[str] = field(default_factory=list)
    """The submodules that become `nn.Identity`, after the tensors are cut."""


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A shared one appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def apply_cut(model: nn.Module, cut: Cut, *, share_uncut: bool = False) -> nn.Module:
    """A copy of `model` with smaller tensors. For a passing trial, it may share the others with `model`."""
    tensors = named_tensors(model)
    if unknown := cut.tensors.keys() - tensors.keys():
        raise SecateurError(f"the plan cuts {min(unknown)}, which {type(model).__name__} does not have")
    smaller = {id(tensors[name]): _narrowed(name, tensors[name], kept) for name, kept in cut.tensors.items()}
    result = copy_of(model, ({id(x): x for x in tensors.values()} if share_uncut else {}) | smaller)
    for before, after in zip(model.modules(), result.modules(), strict=True):
        _update_sizes(before, after)
    for name in cut.blocks:
        if name not in dict(result.named_modules()) or not name:
            raise SecateurError(f"the plan removes {name}, which {type(model).__name__} does not have")
        result.set_submodule(name, nn.Identity())
    return result


def copy_of(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, with `replacements` in place of the objects of those ids."""
    memo = dict(replacements or {})
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # deepcopy refuses a cached result
                memo[id(value)] = value.detach().clone()
            elif type(value) in (OrderedDict, set) and not value:  # hook tables took half of the time
                memo[id(value)] = type(value)()
    return copy.deepcopy(model, memo)


def with_weights_of(source: nn.Module, model: nn.Module) -> nn.Module:
    """Fill `model` from a module of the same shapes. Its own device, types and layout stay."""
    values = named_tensors(source)
    with torch.no_grad():
        for name, tensor in named_tensors(model).items():
            if name in values and values[name].shape == tensor.shape:  # `forward` may have resized a cache
                tensor.copy_(values[name])
    return model


def kept_part(tensor: torch.Tensor, kept: dict[int, Indices]) -> torch.Tensor:
    for dim, indices in sorted(kept.items()):
        index = torch.tensor(indices, dtype=torch.long, device=tensor.device)
        if index.ndim == 1:
            tensor = tensor.index_select(dim, index)
        else:
            parts = tensor.unflatten(0, (len(index), -1))
            tensor = torch.cat([part.index_select(dim, row) for part, row in zip(parts, index, strict=True)])
    return tensor


def _narrowed(name: str, tensor: torch.Tensor, kept: dict[int, Indices]) -> torch.Tensor:
    try:
        part = kept_part(tensor.detach(), kept).clone(memory_format=torch.contiguous_format)
    except (IndexError, RuntimeError, ValueError) as error:
        raise SecateurError(f"the plan does not fit {name}, of shape {list(tensor.shape)}") from error
    return nn.Parameter(part, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else part


def _update_sizes(before: nn.Module, after: Any) -> None:
    """Update the attributes in which torch.nn's layers, and those modelled on them, repeat their shapes."""
    own = [*before.named_parameters(recurse=False), *before.named_buffers(recurse=False)]
    shapes = {name: (tensor.shape, getattr(after, name).shape) for name, tensor in own}
    old, new = shapes.get("weight") or shapes.get("running_mean") or (torch.Size(), torch.Size())
    if old == new:
        return
    if len(old) > 2 and isinstance(groups := getattr(before, "groups", None), int):
        transposed = getattr(before, "transposed", False)
        depthwise = groups > 1 and (old[1] == 1 or (transposed and old[0] == groups))
        after.groups = groups * new[0] // old[0] if depthwise else groups
        sides = (old[0], new[0]), (old[1] * groups, new[1] * after.groups)
        outputs, inputs = sides[::-1] if transposed else sides
        sizes: dict[str, tuple[Any, Any]] = {"out_channels": outputs, "in_channels": inputs}
    elif len(old) == 2:
        rows, columns = zip(old, new, strict=True)
        sizes = {"out_features": rows, "in_features": columns, "embedding_dim": columns}
    else:
        sizes = dict.fromkeys(("num_features", "num_channels", "num_parameters"), (old[0], new[0]))
    sizes["normalized_shape"] = (tuple(old), tuple(new))
    for attribute, (was, now) in sizes.items():
        if vars(before).get(attribute) == was:
            setattr(after, attribute, now)
