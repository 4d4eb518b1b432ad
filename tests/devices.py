"""A pretend accelerator, so that misplaced tensors fail on a machine without one.

    with pretend_device() as device:
        secateur.prune(model, torch.randn(64, 3, 8, 8), keep_macs=0.5, device=device)

Its tensors lie on the CPU, and their storages carry a tag. Make the data inside the block: an older tensor
has no tag until it is moved, and goes with anything, as do those that PyTorch's kernels make for themselves.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
_HOST = torch.device("cpu", 0)
_FACTORIES = (
    "tensor as_tensor from_numpy zeros ones empty full eye arange linspace rand randn randint randperm"
)
_TENSOR = torch._C.TensorBase


class MisplacedError(BaseException):
    """Not an `Exception`, so that no handler of the product's can hide it."""


def _tag(tensor):
    return getattr(tensor.untyped_storage(), "place", None)


def _tagged(tensor, place):
    if place is not None:
        tensor.untyped_storage().place = place
    return tensor


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _place(device):
    return DEVICE if device is not None and torch.device(device) == DEVICE else _HOST


class _Placement(TorchDispatchMode):
    """CUDA's rules: only a copy, a scalar or the indices of a device's tensor may come from the host."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, inputs = func.overloadpacket.__name__, _tensors((args, kwargs))
        indexing = (
            name in ("index", "index_put", "index_put_", "_index_put_impl_") and _tag(inputs[0]) == DEVICE
        )
        checked = _tensors((args[0], args[2:])) if indexing else inputs
        places = {_tag(x) for x in checked if x.ndim or _tag(x) == DEVICE} - {None}
        if len(places) > 1 and name not in ("copy_", "_has_compatible_shallow_copy_type"):
            raise MisplacedError(f"{name} mixes the host and the device")
        result = func(*args, **kwargs or {})
        asked = [
            x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.device) and x.index is not None
        ]
        old = {x.untyped_storage()._cdata for x in inputs}
        for output in _tensors(result):
            if output.untyped_storage()._cdata not in old:
                _tagged(output, next(iter(asked or places), None))
        return result


def _device(tensor):
    return DEVICE if _tag(tensor) == DEVICE else _TENSOR.device.__get__(tensor)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if device is None or device.type != "cpu":
        return _TENSOR.to(tensor, *args, copy=copy, **kwargs)
    if (device == DEVICE) != (_tag(tensor) == DEVICE):
        tensor = torch.ops.aten._to_copy(tensor, device=_place(device))
    return _TENSOR.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)


def _numpy(tensor, *, force=False):
    if _tag(tensor) == DEVICE and not force:
        raise MisplacedError("numpy() of a tensor on the device")
    return _TENSOR.numpy(tensor.cpu(), force=force)


def _placing(factory):
    def make(*args, **kwargs):
        made = factory(*args, **kwargs)
        if any(made is given for given in args):
            return made
        return _tagged(made, _place(kwargs.get("device")))

    return make


@contextmanager
def pretend_device():
    """Python sees `DEVICE` as a tagged tensor's device. PyTorch's own code sees the CPU."""
    deepcopy = torch.Tensor.__deepcopy__
    methods = {
        "device": property(_device),
        "is_cpu": property(lambda x: x.device == torch.device("cpu")),
        "to": _to,
        "cpu": lambda x: x.to("cpu"),
        "numpy": _numpy,
        "__deepcopy__": lambda x, memo: _tagged(deepcopy(x, memo), _tag(x)),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.Tensor, **methods))
        stack.enter_context(
            patch.multiple(torch, **{x: _placing(getattr(torch, x)) for x in _FACTORIES.split()})
        )
        stack.enter_context(_Placement())
        yield DEVICE
