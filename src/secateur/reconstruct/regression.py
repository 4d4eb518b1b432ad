"""Ridge regression of one layer's weights, judged after its activation function σ (Zhang et al. 2016).

    minimise ‖target − σ(base + slope · (x W + b))‖² + λ‖W − W₀‖²

An error that σ flattens does no harm, so each Newton step solves the normal equations for the error that
gets through. A step counts only if it also helps on held-out images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from secateur import distributed
from secateur.calibration import EngineConfig
from secateur.calibration.products import gram, moment, product

Activation = Callable[[torch.Tensor], torch.Tensor]
_Pair = tuple[Any, Any]


@dataclass(frozen=True)
class RegressionData:
    """One process's rows, as (groups, rows, columns). The layer gives `base + slope * (x @ weights)`."""

    x: torch.Tensor
    target: torch.Tensor
    """What the activation function should give."""
    base: torch.Tensor
    slope: torch.Tensor
    fitted: int
    """The rows after this many are held out."""


@dataclass(frozen=True)
class _Fit:
    weights: torch.Tensor
    shift: torch.Tensor
    result: torch.Tensor
    held_out_error: float


def regress(
    rows: RegressionData,
    weights: torch.Tensor,
    activation: Activation | None,
    intercept: bool,
    config: EngineConfig,
    known_gram: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Better `weights`, and a constant to add to their product. It overwrites `rows`."""
    problem = _Problem(rows, weights, activation, intercept, known_gram)
    prior = problem.rescaled(weights)
    fit, solver = _with_best_ridge(problem, prior, config)
    best = _better(prior, fit)
    if activation is not None and fit.held_out_error < (1 - config.newton_gain) * prior.held_out_error:
        error = problem.error(fit)
        penalty = solver.ridge * problem.active_share * (fit.weights - prior.weights)
        direction = solver(problem.gradient(error) - penalty)
        best = _better(fit, problem.along(fit, error, direction, solver.ridge, penalty))
    return best.weights.clone(), best.shift - problem.mean @ (best.weights - weights)


def _with_best_ridge(problem: _Problem, prior: _Fit, config: EngineConfig) -> tuple[_Fit, _Solver]:
    error = problem.error(prior)
    gradient = problem.gradient(error)

    def attempt(level: int) -> tuple[_Fit, _Solver]:
        solver = problem.solver(config.ridge * config.ridge_factor**level)
        return problem.along(prior, error, solver(gradient), solver.ridge), solver

    best, level = attempt(0), 0
    for step in (1, -1) if problem.count < config.ridge_search_rows * prior.weights.shape[1] else ():
        while 0 <= level * step < config.ridge_levels:
            rival = attempt(level + step)
            if not rival[0].held_out_error < (1 - config.ridge_gain) * best[0].held_out_error:
                del rival  # its factor is large
                break
            best, level = rival, level + step
    return best


def _better(fit: _Fit, rival: _Fit) -> _Fit:
    return rival if rival.held_out_error < fit.held_out_error else fit


class _Problem:
    def __init__(
        self,
        rows: RegressionData,
        weights: torch.Tensor,
        activation: Activation | None,
        intercept: bool,
        known_gram: torch.Tensor | None,
    ) -> None:
        self.rows, self.intercept = rows, intercept
        self.count = sum(distributed.gathered(rows.fitted))
        self.activation = activation or torch.clone
        self.floor = 0 if activation else -torch.inf
        self.active = rows.target[:, : rows.fitted] > self.floor
        self.active_share = self._sum(self.active) / self.count + 1e-3
        self.inverse_slope = rows.slope / (rows.slope.square() + 1e-6 * rows.slope.square().mean() + 1e-30)
        self.mean = self._sum(rows.x[:, : rows.fitted]) / self.count * intercept
        self.x = rows.x.sub_(self.mean)[:, : rows.fitted]
        self.all_x = None
        if weights.shape[1] > self.count:  # with fewer rows than unknowns, the dual system is the smaller
            self.all_x = torch.cat([part.to(self.x.device) for part in distributed.gathered(self.x)], 1)
            self.gram = gram(self.all_x.mT)
        else:
            self.gram = distributed.total(gram(self.x)) if known_gram is None else known_gram

    def rescaled(self, weights: torch.Tensor) -> _Fit:
        """Cuts upstream shrink the signal. Restoring each output's gain takes a single unknown."""
        rows, centred = self.rows, product(self.rows.x, weights)
        result = rows.base.addcmul_(centred, rows.slope).add_(self.mean @ weights * rows.slope)
        start = self._judged(weights, torch.zeros_like(rows.slope), result)
        return _better(start, self._stepped(start, self.error(start), (weights, centred), (0, 0), most=1))

    def solver(self, ridge: float) -> _Solver:
        """The fewer the rows for each unknown, the more the old weights are trusted."""
        unknowns = self.x.shape[2]
        energy = self.gram.diagonal(0, 1, 2).sum(1)[:, None, None] / unknowns
        return _Solver(self.gram, (ridge * unknowns / self.count + 1e-3) * energy + 1e-20, self.all_x)

    def error(self, fit: _Fit) -> torch.Tensor:
        """On the fitted rows, in the units of the product."""
        count = self.rows.fitted
        return (
            self.activation(fit.result[:, :count]).sub_(self.rows.target[:, :count]).mul_(-self.inverse_slope)
        )

    def gradient(self, error: torch.Tensor) -> torch.Tensor:
        return distributed.total(moment(self.x, error).contiguous())

    def along(
        self, fit: _Fit, error: torch.Tensor, direction: torch.Tensor, ridge: torch.Tensor, penalty: Any = 0
    ) -> _Fit:
        curvature = ridge * self.active_share * direction.square().sum(1, keepdim=True)
        ridge_terms = curvature, (penalty * direction).sum(1, keepdim=True)
        return self._stepped(fit, error, (direction, product(self.rows.x, direction)), ridge_terms, torch.inf)

    def _stepped(self, fit: _Fit, error: torch.Tensor, line: _Pair, ridge_terms: _Pair, most: float) -> _Fit:
        """One Newton step for each output, in two unknowns: how far to go along a line, and a shift."""
        (direction, move), (ridge_curvature, ridge_slope) = line, ridge_terms
        fitted = move[:, : self.rows.fitted]
        active = (self.active | (fit.result[:, : self.rows.fitted] > self.floor)).to(move.dtype)
        count, total_error = self._sum(active).clamp(min=1), self._sum(error) * self.intercept
        centre = self._sum(active.mul_(fitted)) / count * self.intercept
        curvature = self._sum(active.mul_(fitted)) * 1.001 - count * centre.square() + ridge_curvature
        descent = self._sum(torch.mul(fitted, error, out=active)) - centre * total_error - ridge_slope
        distance = torch.where(curvature > 0, descent / curvature, 0).clamp(-most / 2, most)
        shift = total_error / count - distance * centre
        result = torch.addcmul(fit.result, move, distance * self.rows.slope, out=move).add_(
            shift * self.rows.slope
        )
        return self._judged(fit.weights + distance * direction, fit.shift + shift, result)

    def _judged(self, weights: torch.Tensor, shift: torch.Tensor, result: torch.Tensor) -> _Fit:
        count = self.rows.fitted
        error = (self.rows.target[:, count:] - self.activation(result[:, count:])).square().sum()
        return _Fit(weights, shift, result, float(distributed.total(error).nan_to_num(torch.inf)))

    def _sum(self, table: torch.Tensor) -> torch.Tensor:
        return distributed.total(table.sum(1, keepdim=True))


class _Solver:
    """Applies (xᵀx + ridge)⁻¹."""

    def __init__(self, gram: torch.Tensor, ridge: torch.Tensor, dual_x: torch.Tensor | None) -> None:
        self.ridge, self._x = ridge, dual_x
        system = gram.clone()
        system.diagonal(0, 1, 2).add_(ridge[..., 0])
        # A factor that rounding has spoilt gives a fit that the held-out rows reject.
        self._factor = torch.linalg.cholesky_ex(system).L

    def __call__(self, right: torch.Tensor) -> torch.Tensor:
        if self._x is None:
            return torch.cholesky_solve(right, self._factor)
        return (right - self._x.mT @ torch.cholesky_solve(self._x @ right, self._factor)) / self.ridge
