"""Muon (Jordan et al., 2024), with steps in proportion to each tensor's own size.

A repaired network is close to an optimum that is far steeper in some directions than in others. SGD and Adam
either crawl or shake it apart. An orthogonalised step moves alike in all directions.
"""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

_MOMENTUM = 0.9
_VECTOR_SHARE = 0.2
"""A bias or a scale moves a whole channel at once, so it takes smaller steps."""
_LEAST_SIZE = 1e-3
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """PyTorch's own takes only matrices, and computes in bfloat16 even where that is slow."""

    def __init__(self, parameters: ParamsT, lr: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(self._direction(parameter, parameter.grad), alpha=group["lr"])

    def _direction(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
            state["size"] = parameter.square().mean().sqrt().clamp(min=_LEAST_SIZE)
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
        ahead /= ahead.norm() + 1e-30
        if parameter.squeeze().ndim <= 1:
            return ahead * (_VECTOR_SHARE * state["size"] * parameter.numel() ** 0.5)
        matrix = orthogonalised(ahead.squeeze().flatten(1).to(self._dtype))
        return matrix.reshape(parameter.shape).to(parameter.dtype) * (
            state["size"] * max(matrix.shape) ** 0.5
        )


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Bring singular values of at most 1 close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    first, third, fifth = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), matrix, beta=first
        )
    return matrix
