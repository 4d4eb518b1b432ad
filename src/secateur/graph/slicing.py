"""Slice a module's tensors, and update the sizes that its layers keep."""

from typing import Any

import torch
from torch import nn

from secateur.errors import SecateurError
from secateur.graph.attention import fit_attention
from secateur.graph.attributes import Widths, rewrite
from secateur.graph.copies import copy_of, named_tensors

Indices = list[int] | list[list[int]]
Slices = dict[str, dict[int, Indices]]
"""The kept indices of each parameter or buffer, by dimension.

A grouped convolution keeps other inputs in each of its groups, so its dimension 1 has a list for each.
"""


def slice_tensors(
    model: nn.Module, slices: Slices, widths: Widths | None = None, *, share_uncut: bool = False
) -> nn.Module:
    """A copy of `model` with smaller tensors. For a passing trial, it may share the others with `model`."""
    tensors = named_tensors(model)
    if unknown := slices.keys() - tensors.keys():
        raise SecateurError(f"the plan cuts {min(unknown)}, which {type(model).__name__} does not have")
    smaller = {id(tensors[name]): _narrowed(name, tensors[name], kept) for name, kept in slices.items()}
    result = copy_of(model, ({id(x): x for x in tensors.values()} if share_uncut else {}) | smaller)
    rewrite(result, widths or {})
    for before, after in zip(model.modules(), result.modules(), strict=True):
        _update_sizes(before, after)
    fit_attention(result, restore=False)
    return result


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
    if isinstance(before, nn.RNNBase) and not before.proj_size:
        after.input_size, after.hidden_size = after.weight_ih_l0.shape[1], after.weight_hh_l0.shape[1]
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
