"""How exactly float32 products and convolutions are computed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends


def without_tf32() -> AbstractContextManager[None]:
    """A least-squares solve magnifies the rounding of TF32 and bfloat16."""
    kernels = _BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv
    return _computing_in("ieee", *kernels)


def with_tf32_convolutions() -> AbstractContextManager[None]:
    """PyTorch's default on CUDA, and so what a deployed model's speed depends on."""
    return _computing_in("tf32", _BACKENDS.cudnn.conv)


@contextmanager
def _computing_in(precision: str, *kernels: Any) -> Iterator[None]:
    before = [kernel.fp32_precision for kernel in kernels]
    try:
        for kernel in kernels:
            kernel.fp32_precision = precision
        yield
    finally:
        for kernel, old in zip(kernels, before, strict=True):
            kernel.fp32_precision = old
