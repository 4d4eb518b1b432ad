"""The matrix products that take most of the engine's time.

On a CPU with AVX-512 they go to oneDNN. PyTorch's default, MKL, leaves it unused on AMD processors, and takes
twice as long there.
"""

import torch

from secateur.errors import SecateurError

_ROWS_IN_CACHE = 2048
_COLUMNS = 256
_HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b, for matrices or stacks of them."""
    if not (_HAS_AVX512 and _is_plain(a, b)):
        return a @ b
    left, right = a.flatten(0, -2), b.flatten(0, -2).T
    if not right.T.is_contiguous():  # with gaps between its rows, it gets a kernel a hundred times as slow
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "").view(*a.shape[:-1], -1)


def moment(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """aᵀb, for tall tables."""
    if not (_HAS_AVX512 and _is_plain(a, b)):
        return a.mT @ b
    total = b.new_zeros(*b.shape[:-2], b.shape[-1], a.shape[-1])
    for left, right in zip(b.split(_ROWS_IN_CACHE, -2), a.split(_ROWS_IN_CACHE, -2), strict=True):
        total += product(left.contiguous().mT, right.contiguous())
    return total.mT


def gram(x: torch.Tensor) -> torch.Tensor:
    """xᵀx."""
    return mirrored(add_lower_gram(x.new_zeros(*x.shape[:-2], x.shape[-1], x.shape[-1]), x))


def add_lower_gram(total: torch.Tensor, x: torch.Tensor, weight: float = 1) -> torch.Tensor:
    """Add xᵀx to `total`, on and below the diagonal only: that is half the work, and all there is to know."""
    if x.shape[-1] <= _COLUMNS or not _is_plain(x, x):
        return total.add_(moment(x, x), alpha=weight)
    for rows in x.split(_ROWS_IN_CACHE, -2):
        columns = rows.mT.contiguous()
        for start in range(0, x.shape[-1], _COLUMNS):
            block = slice(start, start + _COLUMNS)
            part = product(columns[..., start:, :], columns[..., block, :].mT)
            total[..., start:, block].add_(part, alpha=weight)
    return total


def mirrored(lower: torch.Tensor) -> torch.Tensor:
    return lower.tril().add_(lower.tril(-1).mT)


def _is_plain(a: torch.Tensor, b: torch.Tensor) -> bool:
    single = a.shape[:-2].numel() == 1 and a.numel() > 0 and b.numel() > 0
    return single and a.is_cpu and a.dtype == torch.float32


def add_moment(total: torch.Tensor, rows: torch.Tensor, weight: float = 1) -> None:
    if total.ndim == 2:
        add_lower_gram(total, rows, weight)
    else:
        total += weight * rows.square().sum(0)


def require_finite(*statistics: torch.Tensor) -> None:
    if not all(x.isfinite().all() for x in statistics):
        raise SecateurError("the model gives NaN or infinity on this data")
