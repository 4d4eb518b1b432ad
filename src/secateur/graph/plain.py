"""A copy of a model in which every weight is an ordinary parameter, as surgery needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from secateur.graph.attention import fit_attention
from secateur.graph.copies import copy_of
from secateur.graph.modes import set_mode


def plain_copy(model: nn.Module) -> nn.Module:
    """A deep copy without parallel or compile wrappers, and with reparametrised weights baked in."""
    return made_plain(copy_of(unwrapped(model)))


def made_plain(model: nn.Module) -> nn.Module:
    """As `plain_copy`, but in place."""
    _make_plain(model)
    fit_attention(model, restore=True)
    return model


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any DataParallel, DistributedDataParallel and torch.compile wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")  # naming the wrapper's class would import the compiler
    return model if compiled is None else unwrapped(compiled)


@contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """Put each module's attributes back afterwards. A filled cache would change what a later pass records."""
    holders: list[Any] = [
        holder
        for module in model.modules()
        for holder in (vars(module), *vars(module).values())
        if type(holder) in (dict, list)
    ]
    contents = [holder.copy() for holder in holders]
    try:
        yield
    finally:
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            (holder.extend if type(holder) is list else holder.update)(content)


def _make_plain(module: nn.Module) -> None:
    _bake_hooks(module)
    if parametrize.is_parametrized(module):
        _bake_parametrizations(module)
    _drop_loading_hooks(module)
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = inner = unwrapped(child)
            _make_plain(inner)


def _bake_hooks(module: nn.Module) -> None:
    for hook in reversed(list(module._forward_pre_hooks.values())):
        if isinstance(hook, prune.BasePruningMethod):
            prune.remove(module, hook._tensor_name)
        elif isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(module, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(module, hook.name)


def _bake_parametrizations(module: Any) -> None:
    """`remove_parametrizations` would edit the class, which a deep copy shares with its original."""
    # In training, spectral norm moves with every read.
    recipes = set_mode(module.parametrizations, training=False)
    with torch.no_grad():
        values = {name: recipe().detach().clone() for name, recipe in recipes.items()}
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, value in values.items():
        if originals := list(recipes[name].parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(value, any(x.requires_grad for x in originals)))
        else:
            module.register_buffer(name, value)


def _drop_loading_hooks(module: Any) -> None:
    """Weight and spectral norm leave hooks behind that expect their old keys, or stop pickling."""
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if hook.hook.__module__.startswith("torch.nn.utils.")]:
        del hooks[key]
