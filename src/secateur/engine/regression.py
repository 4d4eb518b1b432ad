"""Ridge regression of one layer's weights, judged after its activation function.

An error that the activation flattens does no harm, so it is not worth fitting. Each step solves the normal
equations for the error that does get through. Rows from held-out images choose the ridge, and when to stop.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from secateur import distributed

MOST_STEPS = 3
_RIDGE_FACTOR = 4
_PLENTY_OF_ROWS = 48
"""For each unknown. With this many, the ridge hardly matters."""


@dataclass(frozen=True)
class Rows:
    """One process's rows, as (groups, rows, columns). The layer gives `base + slope * (x @ weights)`."""

    x: torch.Tensor
    goal: torch.Tensor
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
    rows: Rows, weights: torch.Tensor, activation: Callable[[torch.Tensor], torch.Tensor] | None, intercept: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Better `weights`, and a constant to add to their product. It overwrites `rows`."""
    problem = _Problem(rows, weights, activation, intercept)
    best = problem.start
    # Upstream cuts shrink the signal. Restoring each output's gain takes one unknown, so it comes first.
    best = min(best, problem.along(best, problem.error(best), weights, 0), key=_by_error)
    prior, error = best, problem.error(best)
    pull, tried = problem.pull(error), {}

    def attempt(level: int) -> float:
        if level not in tried:
            solver = problem.solver(level)
            tried[level] = problem.along(prior, error, solver(pull), solver.ridge), solver
        return tried[level][0].held_out_error

    level = 0
    if problem.count < _PLENTY_OF_ROWS * weights.shape[1]:
        step = 1 if attempt(1) < attempt(0) else -1
        while abs(level) < 4 and attempt(level + step) < attempt(level) * 0.998:
            level += step
    attempt(level)
    fit, solver = tried[level]
    for steps in range(1, MOST_STEPS + 1):
        gain = 1 - fit.held_out_error / max(best.held_out_error, 1e-30)
        best = min(best, fit, key=_by_error)
        if activation is None or gain < 0.01 or steps == MOST_STEPS:
            break
        error, strain = problem.error(fit), solver.ridge * problem.active_share * (fit.weights - prior.weights)
        fit = problem.along(fit, error, solver(problem.pull(error) - strain), solver.ridge, strain)
    return best.weights, best.shift - problem.mean @ (best.weights - weights)


def _by_error(fit: _Fit) -> float:
    return fit.held_out_error


class _Problem:
    def __init__(
        self, rows: Rows, weights: torch.Tensor, activation: Callable[[torch.Tensor], torch.Tensor] | None, intercept: bool
    ) -> None:
        self.rows, self.intercept = rows, intercept
        self.count = sum(distributed.gathered(rows.fitted))
        self.activation = (lambda z: activation(z.clone())) if activation else (lambda z: z)
        self.wanted = self.activation(rows.goal)
        self.active = rows.goal[:, : rows.fitted] > (0 if activation else -torch.inf)
        self.active_share = self._sum(self.active) / self.count + 1e-3
        self.inverse_slope = rows.slope / (rows.slope.square() + 1e-6 * rows.slope.square().mean() + 1e-30)
        result = rows.base.addcmul_(rows.x @ weights, rows.slope)
        self.start = self._judged(weights, torch.zeros_like(rows.slope), result)
        self.mean = self._sum(rows.x[:, : rows.fitted]) / self.count * intercept
        self.x = rows.x.sub_(self.mean)[:, : rows.fitted]
        self.all_x = None
        if weights.shape[1] > self.count:  # with fewer rows than unknowns, the smaller system is the dual one
            self.all_x = torch.cat([part.to(self.x.device) for part in distributed.gathered(self.x)], 1)
        self.gram = distributed.total(_gram(self.x)) if self.all_x is None else _gram(self.all_x.mT)

    def solver(self, level: int) -> "_Solver":
        """The fewer the rows for each unknown, the more the old weights are trusted."""
        unknowns = self.x.shape[2]
        energy = self.gram.diagonal(0, 1, 2).sum(1)[:, None, None] / unknowns
        strength = (4 * unknowns / self.count) * _RIDGE_FACTOR**level + 1e-3
        return _Solver(self.gram, strength * energy + 1e-20, self.all_x)

    def error(self, fit: _Fit) -> torch.Tensor:
        """On the fitted rows, in the units of the product."""
        count = self.rows.fitted
        return (self.wanted[:, :count] - self.activation(fit.result[:, :count])).mul_(self.inverse_slope)

    def pull(self, error: torch.Tensor) -> torch.Tensor:
        return distributed.total(self.x.mT @ error)

    def along(
        self, fit: _Fit, error: torch.Tensor, direction: torch.Tensor, ridge: torch.Tensor | float, strain: torch.Tensor | float = 0
    ) -> _Fit:
        """Move each output along `direction` as far as is best for it: one Newton step."""
        shift = self._sum(error) / self.count * self.intercept
        move = torch.baddbmm(shift, self.rows.x, direction)
        fitted = move[:, : self.rows.fitted]
        felt = fitted.square().mul_(self.active | (fit.result[:, : self.rows.fitted] > 0))
        curvature = self._sum(felt) + ridge * self.active_share * direction.square().sum(1, keepdim=True)
        descent = self._sum(fitted * error) - (strain * direction).sum(1, keepdim=True)
        distance = torch.where(curvature > 0, descent / curvature, 0)
        if not isinstance(ridge, torch.Tensor):
            distance = distance.clamp(-0.5, 1)
        result = move.mul_(distance * self.rows.slope).add_(fit.result)
        return self._judged(fit.weights + distance * direction, fit.shift + distance * shift, result)

    def _judged(self, weights: torch.Tensor, shift: torch.Tensor, result: torch.Tensor) -> _Fit:
        count = self.rows.fitted
        error = (self.wanted[:, count:] - self.activation(result[:, count:])).square().sum()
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


def _gram(x: torch.Tensor) -> torch.Tensor:
    """xᵀx. It is symmetric, so of a large one only the blocks on and below the diagonal are multiplied."""
    if x.shape[2] < 256:
        return x.mT @ x
    left, right = x.chunk(2, 2)
    corner = right.mT @ left
    return torch.cat([torch.cat([_gram(left), corner.mT], 2), torch.cat([corner, _gram(right)], 2)], 1)
