"""Switch a model between training and eval mode, without running anything else of its user's."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

from torch import nn


def set_mode[M: nn.Module](model: M, *, training: bool) -> M:
    """As `train` and `eval`. Where a module gives those names another job, `nn.Module`'s own stand in."""
    with ExitStack() as stack:
        for module in model.modules():
            for name in ("train", "eval"):
                if not _only_switches(module, name):
                    stack.enter_context(patch.object(module, name, partial(getattr(nn.Module, name), module)))
        model.train(True) if training else model.eval()
    return model


def _only_switches(module: nn.Module, name: str) -> bool:
    """Judged unrun: each override takes a mode, as PyTorch's does, or just hands its arguments on."""
    for method in (vars(owner)[name] for owner in (module, *type(module).__mro__) if name in vars(owner)):
        if method is getattr(nn.Module, name) or not callable(method):
            return callable(method)
        first = next((x for x in inspect.signature(method).parameters.values() if x.name != "self"), None)
        names = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
        hands_on = "super" in names and ("train" in names or "eval" in names)
        if first is None:
            fits = name == "eval" and hands_on
        elif first.name in ("mode", "training"):
            fits = name == "train" and first.default in (True, False, first.empty)
        else:
            fits = hands_on and (first.default is True or first.kind is first.VAR_POSITIONAL)
        if not (fits and hands_on):
            return fits
    return False


@contextmanager
def differentiable_rnns(model: nn.Module) -> Iterator[None]:
    """cuDNN can back-propagate only through an RNN in training mode, which without dropout equals eval."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and not module.training:
                stack.enter_context(patch.multiple(module, training=True, dropout=0.0))
        yield
