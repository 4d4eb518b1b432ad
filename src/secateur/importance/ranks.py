"""The order in which a split layer loses its rank, and the damage that this does.

    minimise ‖Lᵀ(M − PQ)K‖²,  with A = LLᵀ and G = KKᵀ

A singular value decomposition solves that for every rank at once (as in EigenDamage, Wang et al. 2019). The
damage is measured as that of channels is, E[(g · r)²] with r what the rank leaves out, so the two compare.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_input

from secateur import distributed
from secateur.calibration import KroneckerFactors
from secateur.calibration.kronecker import damped
from secateur.calibration.products import product
from secateur.transforms.factors import as_matrix, as_weight, break_even_rank, kernel_of


def leading_factors(
    matrix: torch.Tensor, inputs: torch.Tensor, gradients: torch.Tensor, rank: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """P and Q, the most important component first. `inputs` and `gradients` are A and G, damped."""
    if len(gradients) < len(inputs):  # the smaller side has the cheaper eigenvectors
        second, first = leading_factors(matrix.T, gradients, inputs, rank)
        return first.T, second.T
    root = torch.linalg.cholesky(inputs.double()).float()
    whitened = product(root.T, matrix)
    vectors = torch.linalg.eigh(product(product(whitened, gradients), whitened.T))[1][:, -rank:].flip(1)
    return torch.linalg.solve_triangular(root.T, vectors, upper=True), product(vectors.T, whitened)


def gradient_metric(factors: KroneckerFactors, kept: torch.Tensor | None = None) -> torch.Tensor:
    """G, for the outputs that are `kept`."""
    moment, config = factors.gradients, factors.config
    if kept is not None:
        columns = kept.repeat(len(moment) // len(kept))
        moment = moment[columns][:, columns]
    shrinkage = config.gradient_shrinkage * len(factors.weight) / max(factors.samples, 1)
    return damped(moment, shrinkage, config.gradient_damping)


class RankDamage:
    def __init__(self, factors: KroneckerFactors) -> None:
        factors.finish()
        weight, self._halves, self._bias = factors.weight, factors.halves, factors.bias
        self._is_overwritten = factors.is_overwritten
        inputs, size = damped(factors.inputs, 0, factors.config.input_damping), break_even_rank(weight.shape)
        first, second = leading_factors(as_matrix(weight), inputs, gradient_metric(factors), size - 1)
        height, width = kernel_of(weight.shape)
        self._first = as_weight(first, (size - 1, weight.shape[1], height, 1)[: weight.ndim]).contiguous()
        self._second = as_weight(second, (len(weight), size - 1, 1, width)[: weight.ndim]).contiguous()
        self._total, self._samples = weight.new_zeros(size - 1, dtype=torch.float64), 0

    def watch(self, result: torch.Tensor, source: torch.Tensor) -> Callable[[torch.Tensor], None]:
        first, second = ({k: v for k, v in x.items() if k != "kernel_size"} for x in self._halves or ({}, {}))
        layer, dim = (F.conv2d, -3) if self._halves else (F.linear, -1)
        held = [layer(source, self._first, **first), result.clone() if self._is_overwritten else result]

        def by_channel(x: torch.Tensor) -> torch.Tensor:
            return x.movedim(dim, -1).reshape(len(x), -1, x.shape[dim]).sum(1).double()

        def add(gradient: torch.Tensor) -> None:
            between, result = held.pop(0), held.pop()  # a hook lives as long as the whole graph does
            whole = by_channel(result * gradient)
            if self._bias is not None:
                whole -= self._bias * by_channel(gradient)
            kept = by_channel(between.mul_(self._back(gradient, between, second))).cumsum(1)
            self._total += (whole.sum(1, keepdim=True) - kept).square().sum(0)
            self._samples += len(gradient)

        return add

    def curve(self) -> np.ndarray:
        """With the layer whole, and then at each rank from the highest down."""
        mean = distributed.total(self._total).cpu().numpy() / max(1, sum(distributed.gathered(self._samples)))
        return np.append(0, mean[::-1])

    def _back(self, gradient: torch.Tensor, between: torch.Tensor, geometry: dict) -> torch.Tensor:
        """Through the second half."""
        if not self._halves:
            return gradient @ self._second
        if isinstance(geometry["padding"], str):
            reach = geometry["dilation"][1] * (self._second.shape[3] - 1) * (geometry["padding"] == "same")
            padded = F.conv_transpose2d(gradient, self._second, dilation=geometry["dilation"])
            return padded.narrow(-1, reach // 2, between.shape[-1])
        return conv2d_input(between.shape, self._second, gradient, **geometry)
