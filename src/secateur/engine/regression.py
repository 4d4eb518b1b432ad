"""Ridge regression for one layer, over rows that may be spread across processes."""

from collections.abc import Callable

import torch

from secateur import distributed

RIDGE = 1.0
FLOOR = 1e-4
ROUNDS = 4
RELAX = 1.0


class Regression:
    """Finds the change of weights that best explains a residual. It has one problem for each group."""

    def __init__(self, x: torch.Tensor, intercept: bool) -> None:
        """`x` is (groups, rows, unknowns), and is overwritten."""
        self.rows = sum(distributed.gathered(x.shape[1]))
        self.intercept = intercept
        self.mean = self.average(x) * intercept
        self.x = x.sub_(self.mean)
        unknowns = x.shape[2]
        self._is_wide = unknowns > self.rows
        gram = None if self._is_wide else distributed.total(_gram(x))
        energy = distributed.total(x.square().sum(1)) if gram is None else gram.diagonal(0, 1, 2)
        # The fewer the rows for each unknown, the more the old weights are trusted.
        strength = RIDGE * unknowns / self.rows + FLOOR
        self._ridge = (strength * (energy + MIX * energy.mean(1, keepdim=True)) + 1e-20)[..., None]
        if gram is None:
            self._all = torch.cat([part.to(x.device) for part in distributed.gathered(x)], 1)
            gram = self._all @ (self._all.mT / self._ridge)
            gram.diagonal(0, 1, 2).add_(1)
        else:
            gram.diagonal(0, 1, 2).add_(self._ridge[..., 0])
        self._factor, failed = torch.linalg.cholesky_ex(gram)
        if failed.any():
            self._factor = torch.linalg.cholesky(
                gram.double() + 1e-3 * gram.diagonal(0, 1, 2).diag_embed()
            ).float()

    def average(self, values: torch.Tensor) -> torch.Tensor:
        return distributed.total(values.sum(1, keepdim=True)) / self.rows

    def fit(
        self, residuals: list[Callable[[torch.Tensor], torch.Tensor]], start: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The change of weights, the change of offset, and the predictions that they lead to from `start`.

        Each of `residuals` gives the error that is left for given predictions, and is solved for in turn.
        """
        change, shift, predictions = (
            torch.zeros_like(self._ridge),
            torch.zeros_like(self._ridge[:, :1]),
            start,
        )
        for i, residual in enumerate(residuals):
            error = residual(predictions)
            relax = RELAX if i else 1
            shift = shift + relax * self.average(error) * self.intercept
            change = change + relax * self._solve(distributed.total(self.x.mT @ error) - self._ridge * change)
            predictions = torch.baddbmm(start + shift, self.x, change)
        return change, shift - self.mean @ change, predictions

    def _solve(self, right: torch.Tensor) -> torch.Tensor:
        if not self._is_wide:
            return torch.cholesky_solve(right, self._factor)
        scaled = right / self._ridge  # Woodbury's identity
        return scaled - self._all.mT @ torch.cholesky_solve(self._all @ scaled, self._factor) / self._ridge


MIX = 0.1


def _gram(x: torch.Tensor) -> torch.Tensor:
    """xᵀx. It is symmetric, so of a large one only the blocks on and below the diagonal are multiplied."""
    if x.shape[2] < 256:
        return x.mT @ x
    left, right = x.chunk(2, 2)
    corner = right.mT @ left
    return torch.cat([torch.cat([_gram(left), corner.mT], 2), torch.cat([corner, _gram(right)], 2)], 1)
