"""Optimal Brain Surgeon (Hassibi and Stork 1993) for whole channels, over all of a group's consumers.

A consumer predicts the channels that it loses from those that it keeps. With P the inverse of its channels'
covariance and Q the second moment of their gradient, losing the set S does the damage

    tr(P[S,S]⁻¹ Q[S,S])

Channels go greedily by that, and both matrices update in closed form.
"""

from dataclasses import dataclass

import numpy as np
import torch

from secateur.calibration import Curvature
from secateur.graph import Group
from secateur.importance.base import Channels, Importance


class OptimalBrainSurgeon(Importance):
    def scores(self, channels: Channels) -> torch.Tensor:
        """Each channel's turn."""
        return torch.from_numpy(_order(channels).argsort())


@dataclass
class Problem:
    """P and Q for each consumer, with `width` columns for each of the group's remaining channels."""

    p: torch.Tensor
    q: torch.Tensor
    width: int

    def scores(self) -> np.ndarray:
        """The damage of removing each channel next."""
        if self.width == 1:
            damage = self.q.diagonal(0, 1, 2) / self.p.diagonal(0, 1, 2)
        else:
            channels = self.p.shape[1] // self.width
            blocks = (-1, channels, self.width, channels, self.width)
            p, q = (x.reshape(blocks).diagonal(0, 1, 3).movedim(-1, 1) for x in (self.p, self.q))
            damage = torch.linalg.solve(p, q).diagonal(0, 2, 3).sum(-1)
        return damage.sum(0).cpu().numpy()

    def among(self, channels: np.ndarray) -> Problem:
        columns = self._columns(channels)
        p, q = (x[:, columns[:, None], columns] for x in (self.p, self.q))
        return Problem(p, q, self.width)

    def remove(self, channels: np.ndarray) -> None:
        gone = self._columns(channels)
        self._update(self, gone, slice(None))
        self.p[:, gone, gone] = 1  # it stays invertible

    def without(self, channels: np.ndarray, others: np.ndarray) -> Problem:
        """That of the `others`, once these channels have gone."""
        self._update(rest := self.among(others), self._columns(channels), self._columns(others))
        return rest

    def _update(self, rest: Problem, gone: torch.Tensor, columns: torch.Tensor | slice) -> None:
        """`rest` has these columns."""
        p_rows, q_rows = self.p[:, gone], self.q[:, gone]
        u = torch.linalg.solve_ex(p_rows[:, :, gone], p_rows[:, :, columns]).result
        v = q_rows[:, :, columns] - q_rows[:, :, gone] @ u / 2
        rest.p.baddbmm_(u.mT, p_rows[:, :, columns], alpha=-1)
        rest.q.baddbmm_(torch.cat([u, v], 1).mT, torch.cat([v, u], 1), alpha=-1)

    def _columns(self, channels: np.ndarray) -> torch.Tensor:
        columns = channels[:, None] * self.width + np.arange(self.width)
        return torch.from_numpy(columns.ravel()).to(self.p.device)


def _order(channels: Channels) -> np.ndarray:
    """Each round runs the exact greedy search among the likeliest channels, then updates the rest at once."""
    group, consumers = channels.group, channels.consumers
    problem = _problem(group, [x for x in consumers if x.stats.can_compensate])
    uncompensated = ((x, x.stats.covariance * x.grad_moment) for x in consumers if not x.stats.can_compensate)
    fixed, config = channels.total(uncompensated).cpu().numpy(), channels.config
    per_step = np.bincount(group.partitions) * group.step // group.size
    steps = -(-max(group.size // config.obs_rounds, config.obs_least_round) // group.step)
    remaining, order = np.arange(group.size), []
    while len(remaining):
        left = Group("", remaining, group.partitions[remaining])
        pool = left.removal_order(problem.scores() + fixed[remaining])[: 2 * steps * group.step]
        trial, partitions, open_ = problem.among(pool), left.partitions[pool], np.ones(len(pool), bool)
        chosen = []
        for _ in range(min(steps, len(remaining) // group.step)):
            quota = per_step.copy()
            while quota.any():
                allowed = np.flatnonzero(open_ & (quota[partitions] > 0))
                best = allowed[(trial.scores() + fixed[remaining[pool]])[allowed].argmin()]
                trial.remove(np.array([best]))
                open_[best] = False
                quota[partitions[best]] -= 1
                chosen.append(pool[best])
        order += remaining[chosen].tolist()
        others = np.setdiff1d(np.arange(len(remaining)), chosen)
        problem, remaining = problem.without(np.array(chosen), others), remaining[others]
    return np.array(order)


def _problem(group: Group, consumers: list[Curvature]) -> Problem:
    """A consumer may take a channel twice or not at all, so columns that stand for nothing fill the gaps."""
    places = [group.positions(x.stats.units) for x in consumers]
    width = max([1, *(int(np.bincount(channels[channels >= 0]).max()) for channels in places)])
    device = consumers[0].grad_moment.device if consumers else None
    dtype = torch.float32 if all(x.stats.dtype == torch.float32 for x in consumers) else torch.float64
    p = torch.eye(group.size * width, dtype=dtype, device=device).repeat(len(consumers), 1, 1)
    q = torch.zeros_like(p)
    for index, (consumer, channels) in enumerate(zip(consumers, places, strict=True)):
        columns = np.argsort(channels, kind="stable")[(channels < 0).sum() :]
        ranked = channels[columns]
        slots = torch.from_numpy(ranked * width + np.arange(len(ranked)) - np.searchsorted(ranked, ranked))
        for matrix, given in ((p[index], consumer.precision), (q[index], consumer.grad_moment)):
            if len(matrix) == len(given) == len(slots) and np.array_equal(slots, columns):
                matrix.copy_(given)
            else:
                matrix[slots[:, None], slots] = given[columns][:, columns].to(dtype)
    return Problem(p, q, width)
