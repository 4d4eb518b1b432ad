"""How exactly float32 products and convolutions are computed.

PyTorch has two interfaces for this, and the older raises when it is read while they disagree, as it is by
`cudnn.flags`. It sets both, so it makes each change. The newer only repeats the change, for the kernels that
the older cannot reach, and for a caller whose own settings have left the older unreadable.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_CUDNN = _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn
_OTHERS = _BACKENDS.cudnn, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv


def without_tf32() -> AbstractContextManager[None]:
    """A least-squares solve magnifies the rounding of TF32 and bfloat16."""
    return _computing_in("ieee", *_CUDNN, *_OTHERS)


def with_tf32_convolutions() -> AbstractContextManager[None]:
    """PyTorch's default on CUDA, and so what a deployed model's speed depends on."""
    return _computing_in("tf32", *_CUDNN)


@contextmanager
def _computing_in(precision: str, *kernels: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for kernel in kernels:
            undo.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
            _BACKENDS.cudnn.allow_tf32 = precision == "tf32"
        if precision == "ieee":
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
        for kernel in kernels:
            kernel.fp32_precision = precision
        yield
