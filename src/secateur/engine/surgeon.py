"""Order a group's channels by Optimal Brain Surgeon, jointly over all of its readers.

A reader predicts the channels that it loses from those that it keeps. With P the inverse of its channels'
covariance and Q the second moment of their gradient, the error that remains from losing the set S does
damage tr(P[S,S]⁻¹ Q[S,S]). Both matrices update in closed form as channels go.
"""

from dataclasses import dataclass

import numpy as np
import torch

from secateur.engine.statistics import Inflow, Inflows
from secateur.graph import Graph, Group
from secateur.progress import track

ROUNDS = 12
SMALLEST_ROUND = 32


def removal_orders(graph: Graph, inflows: Inflows) -> list[np.ndarray]:
    """Each group's channels, in the order in which to remove them."""
    readers: dict[Group, list[Inflow]] = {group: [] for group in graph.groups}
    for inflow in inflows.values():
        for group in graph.groups_on(inflow.units):
            readers[group].append(inflow)
    return [_order(group, readers[group]) for group in track(graph.groups, "Ordering channels")]


@dataclass
class Problem:
    """P and Q for each reader, with `width` columns for each of the group's remaining channels."""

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

    def among(self, channels: np.ndarray) -> "Problem":
        columns = self._columns(channels)
        p, q = (x.index_select(1, columns).index_select(2, columns) for x in (self.p, self.q))
        return Problem(p, q, self.width)

    def remove(self, channels: np.ndarray) -> None:
        gone = self._columns(channels)
        p_rows, q_rows = self.p[:, gone], self.q[:, gone]
        u = torch.linalg.solve_ex(p_rows[:, :, gone], p_rows).result
        v = q_rows - q_rows[:, :, gone] @ u / 2
        self.p.baddbmm_(u.mT, p_rows, alpha=-1)
        self.q.baddbmm_(torch.cat([u, v], 1).mT, torch.cat([v, u], 1), alpha=-1)
        self.p[:, gone, gone] = 1  # it stays invertible

    def _columns(self, channels: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((channels[:, None] * self.width + np.arange(self.width)).ravel()).to(
            self.p.device
        )


def _order(group: Group, inflows: list[Inflow]) -> np.ndarray:
    """Each round runs the exact greedy search among the likeliest channels, then updates the rest at once."""
    problem, fixed = _problem(group, [inflow for inflow in inflows if inflow.mends]), np.zeros(group.size)
    for inflow in inflows:
        if not inflow.mends:
            channels = group.positions(inflow.units)
            np.add.at(
                fixed,
                channels[channels >= 0],
                (inflow.spread * inflow.influence).cpu().numpy()[channels >= 0],
            )
    per_step = np.bincount(group.cells) * group.step // group.size
    steps = -(-max(group.size // ROUNDS, SMALLEST_ROUND) // group.step)
    remaining, order = np.arange(group.size), []
    while len(remaining):
        left = Group("", remaining, group.cells[remaining])
        pool = left.removal_order(problem.scores() + fixed[remaining])[: 2 * steps * group.step]
        trial, cells, open_ = problem.among(pool), left.cells[pool], np.ones(len(pool), bool)
        chosen = []
        for _ in range(min(steps, len(remaining) // group.step)):
            quota = per_step.copy()
            while quota.any():
                allowed = np.flatnonzero(open_ & (quota[cells] > 0))
                best = allowed[(trial.scores() + fixed[remaining[pool]])[allowed].argmin()]
                trial.remove(np.array([best]))
                open_[best] = False
                quota[cells[best]] -= 1
                chosen.append(pool[best])
        order += remaining[chosen].tolist()
        others = np.setdiff1d(np.arange(len(remaining)), chosen)
        problem.remove(np.array(chosen))
        problem, remaining = problem.among(others), remaining[others]
    return np.array(order)


def _problem(group: Group, inflows: list[Inflow]) -> Problem:
    """A reader may take a channel twice or not at all, so columns that stand for nothing fill the gaps."""
    places = [group.positions(inflow.units) for inflow in inflows]
    width = max([1, *(np.bincount(channels[channels >= 0]).max() for channels in places)])
    device = inflows[0].spread.device if inflows else None
    p = torch.eye(group.size * width, dtype=torch.float64, device=device).repeat(len(inflows), 1, 1)
    q = torch.zeros_like(p)
    for index, (inflow, channels) in enumerate(zip(inflows, places, strict=True)):
        columns = np.argsort(channels, kind="stable")[(channels < 0).sum() :]
        ranked = channels[columns]
        slots = torch.from_numpy(ranked * width + np.arange(len(ranked)) - np.searchsorted(ranked, ranked))
        p[index, slots[:, None], slots] = inflow.precision[columns][:, columns].double()
        q[index, slots[:, None], slots] = inflow.influence[columns][:, columns].double()
    return Problem(p, q, int(width))
