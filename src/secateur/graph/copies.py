"""Copies of a module, and of its weights."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A shared one appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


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
