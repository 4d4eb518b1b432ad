"""Refit a layer that is to be split: the halves P and Q that come closest to its best dense weights W.

    minimise Σ over rows x of ‖x (W − PQ)‖², in the metric of the outputs' gradient

P starts from the decomposition that ordered the ranks. That takes a kernel's columns to be independent, so
alternating least squares then corrects it. Last, Q is regressed like any other layer.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from secateur import distributed
from secateur.calibration import EngineConfig, KroneckerFactors
from secateur.calibration.kronecker import damped
from secateur.calibration.products import gram, product
from secateur.importance.ranks import gradient_metric, leading_factors
from secateur.reconstruct.regression import Activation, RegressionData, regress
from secateur.transforms.factors import as_matrix, as_weight, kernel_of

_ROWS_AT_ONCE = 2048


@dataclass(eq=False)
class Split:
    factors: KroneckerFactors
    rank: int
    kept: torch.Tensor
    """Whether each of the layer's outputs stays."""
    _halves: tuple[torch.Tensor, torch.Tensor] | None = None

    def regress(
        self, rows: RegressionData, weight: torch.Tensor, activation: Activation | None, intercept: bool
    ) -> torch.Tensor:
        """Set `weight` to the halves' product, and give a constant to add to the output."""
        metric, config = gradient_metric(self.factors, self.kept.to(weight.device)), self.factors.config
        first, second, shift = _regressed(rows, weight, self.rank, metric, activation, intercept, config)
        self._halves = first, second
        weight.copy_(as_weight(product(first, second), weight.shape))
        return shift

    @torch.no_grad()
    def fill(self, halves: Any, whole: Any) -> None:
        """With too few samples to regress on, a plain decomposition has to do."""
        matrix = as_matrix(whole.weight)
        inputs, gradients = (torch.eye(size, device=matrix.device) for size in matrix.shape)
        parts = self._halves or leading_factors(matrix, inputs, gradients, self.rank)
        for half, part in zip(halves, parts, strict=True):
            half.weight.copy_(as_weight(part, half.weight.shape))
        if whole.bias is not None:
            halves[1].bias.copy_(whole.bias)


def _regressed(
    rows: RegressionData,
    weight: torch.Tensor,
    rank: int,
    gradients: torch.Tensor,
    activation: Activation | None,
    intercept: bool,
    config: EngineConfig,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """P, Q, and a constant to add to the output. It overwrites `rows`."""
    (height, width), x = kernel_of(weight.shape), rows.x[0]
    for part in x.split(_ROWS_AT_ONCE):  # with a kernel's columns outermost, P applies to each of them alike
        part.copy_(part.unflatten(1, (height, width, -1)).transpose(1, 2).flatten(1).clone())
    old, count = _stacked(as_matrix(weight), width), sum(distributed.gathered(rows.fitted))
    mean = distributed.total(x[: rows.fitted].sum(0, keepdim=True)) / count * intercept
    x -= mean
    rows.base.add_(mean @ old * rows.slope)
    moment, own = distributed.total(gram(x[: rows.fitted])), replace(rows, base=rows.base.clone())
    (dense,), _ = regress(own, old[None], activation, intercept, config, moment[None])

    moment = damped(moment, config.factor_ridge * len(moment) / count, config.input_damping)
    first, second = _closest(dense, moment, gradients, rank, width, config)
    between = product(x.view(-1, len(first)), first).view(1, len(x), -1)
    (second,), (shift,) = regress(replace(rows, x=between), second[None], activation, intercept, config)
    shift = shift + mean @ (old - _expanded(first, second))
    balance = (second.norm() / first.norm().clamp(min=1e-30)).sqrt().clamp(min=1e-30)
    return first * balance, _side_by_side(second, width) / balance, shift


def _closest(
    dense: torch.Tensor,
    moment: torch.Tensor,
    gradients: torch.Tensor,
    rank: int,
    width: int,
    config: EngineConfig,
) -> tuple[torch.Tensor, torch.Tensor]:
    """P, and Q stacked as `dense` is."""
    inputs, metric = (
        x.view(width, -1, width, len(x) // width).diagonal(0, 0, 2).mean(-1) for x in (moment, gradients)
    )
    first, _ = leading_factors(_side_by_side(dense, width), inputs, gradients, rank)
    wanted = product(moment, dense)
    second = _best_second(first, moment, wanted)
    for _ in range(config.factor_rounds if width > 1 else 0):
        first = _better_first(first, second, moment, inputs, wanted, metric, config.factor_steps)
        second = _best_second(first, moment, wanted)
    # Uncorrelated channels of equal variance suit both the ridge and a later quantisation.
    root = torch.linalg.cholesky(damped(product(product(first.T, inputs), first).double(), 0, 1e-5)).float()
    first = torch.linalg.solve_triangular(root.T, first, upper=True, left=False)
    return first, (root.T @ second.unflatten(0, (width, -1))).flatten(0, 1)


def _stacked(matrix: torch.Tensor, width: int) -> torch.Tensor:
    """The blocks of a kernel's columns, one above the other."""
    return torch.cat(matrix.chunk(width, 1))


def _side_by_side(stacked: torch.Tensor, width: int) -> torch.Tensor:
    return torch.cat(stacked.chunk(width), 1)


def _expanded(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.cat([product(first, part) for part in second.split(first.shape[1])])


def _best_second(first: torch.Tensor, moment: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    def through_first(matrix: torch.Tensor) -> torch.Tensor:
        return torch.cat([product(first.T, part) for part in matrix.split(len(first))])

    system = through_first(through_first(moment).T).double()
    system.diagonal().mul_(1 + 1e-5).add_(1e-30)
    return torch.cholesky_solve(through_first(wanted).double(), torch.linalg.cholesky_ex(system).L).float()


def _better_first(
    first: torch.Tensor,
    second: torch.Tensor,
    moment: torch.Tensor,
    inputs: torch.Tensor,
    wanted: torch.Tensor,
    metric: torch.Tensor,
    steps: int,
) -> torch.Tensor:
    """By conjugate gradients, preconditioned by the problem in which a kernel's columns are independent."""
    weighted = product(second, metric).split(first.shape[1])

    def back(error: torch.Tensor) -> torch.Tensor:
        pairs = zip(error.chunk(len(weighted)), weighted, strict=True)
        return torch.stack([product(part, own.T) for part, own in pairs]).sum(0)

    left, right = (torch.linalg.inv(damped(x, 1e-4, 1e-8)) for x in (inputs, back(second)))
    residual = back(wanted - product(moment, _expanded(first, second)))
    direction, previous = torch.zeros_like(first), first.new_ones(())
    for _ in range(steps):
        guess = product(product(left, residual), right)
        size = (guess * residual).sum().clamp(min=1e-30)
        direction, previous = guess + size / previous * direction, size
        image = back(product(moment, _expanded(direction, second)))
        length = size / (direction * image).sum().clamp(min=1e-30)
        first, residual = first + length * direction, residual - length * image
    return first
