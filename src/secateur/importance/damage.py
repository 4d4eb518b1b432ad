"""How far the output moves as each group loses more and more channels.

    damage(k) = E[(g · r)²], with r the part of the first k channels that their consumers cannot predict

This is a first-order Taylor estimate (Molchanov et al. 2019) of the error after compensation. In the order of
removal, r splits into one uncorrelated term per channel, so one backward pass gives every point of every
curve. Cutting and running the model for each group and width would take thousands.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from secateur import distributed
from secateur.calibration import Calibration, Curvature, InputStats, Statistics, heap
from secateur.calibration.curvature import Watcher, back_propagate
from secateur.calibration.products import product, require_finite
from secateur.data import Samples
from secateur.graph import Graph, Group, Layer
from secateur.tasks import Task

AllTerms = dict[InputStats, "Terms"]


def damage_curves(
    calibration: Calibration,
    task: Task,
    samples: Samples,
    statistics: Statistics,
    terms: AllTerms,
    watchers: Mapping[int, Watcher] = {},
) -> list[np.ndarray]:
    """For each group, the squared relative change of the output after 0, 1, 2... removals.

    `samples` must not be those that `statistics` came from.
    """
    graph, device = calibration.graph, calibration.device
    sizes = [1, *(group.size for group in graph.groups)]
    total, seen = torch.zeros(len(graph.owners), dtype=torch.float64, device=device), 0
    for recorded in calibration.passes(samples, "Measuring damage"):
        change = total.new_zeros(recorded.batch.size, len(graph.owners))
        back_propagate(recorded, task, watchers, statistics, partial(_add_change, change, terms))
        total += torch.cat([own.cumsum(1) for own in change.split(sizes, 1)], 1).square().sum(0)
        seen += recorded.batch.size
    heap.trim()
    require_finite(distributed.total(total))
    mean = total.cpu().numpy() / max(1, sum(distributed.gathered(seen)))
    return [np.append(0, mean[group.units]) for group in graph.groups]


def uncorrelated_terms(graph: Graph, curvatures: list[Curvature], orders: list[np.ndarray]) -> AllTerms:
    turn = np.zeros(len(graph.owners), int)
    for group, order in zip(graph.groups, orders, strict=True):
        turn[group.units[order]] = group.units
    return {curvature.stats: Terms.of(curvature, graph, turn) for curvature in curvatures}


def lasting_shares(graph: Graph, of_first_layer: float, factors: Sequence[Layer] = ()) -> list[float]:
    """How much of each group's damage, then each rank's, outlasts the repair. Later refits undo some."""
    depths: dict[Group, list[float]] = {group: [] for group in graph.groups}
    for place, layer in enumerate(graph.layers, 1):
        for group in [] if layer.depthwise else graph.groups_on(layer.inputs):
            depths[group].append(place / len(graph.layers))
    of_ranks = ([(graph.layers.index(layer) + 1) / len(graph.layers)] for layer in factors)
    return [of_first_layer ** (1 - np.mean(own or [1])) for own in (*depths.values(), *of_ranks)]


@dataclass(frozen=True)
class Terms:
    """Term k is (channels · analysis[:, k]) times (gradient · synthesis[:, k]), and counts from turn k."""

    turns: torch.Tensor
    analysis: torch.Tensor | None = None
    synthesis: torch.Tensor | None = None

    @classmethod
    def of(cls, curvature: Curvature, graph: Graph, turn: np.ndarray) -> Terms:
        stats = curvature.stats
        turns, device = turn[stats.units], stats.mean.device
        if not stats.can_compensate:
            return cls(torch.from_numpy(turns).to(device))
        columns = np.argsort(turns, kind="stable")[(turns == 0).sum() :]
        analysis, synthesis = stats.mean.new_zeros(2, len(columns), len(stats.units))
        starts = np.flatnonzero(np.diff(graph.owners[stats.units[columns]], prepend=-2, append=-2))
        for start, end in pairwise(starts):  # each group's terms
            own, others = columns[start:end], np.setdiff1d(np.arange(len(stats.units)), columns[start:end])
            rows = curvature.precision.index_select(0, place := torch.from_numpy(own).to(device))
            factor = torch.linalg.cholesky(rows.index_select(1, place).double()).to(stats.dtype)
            solve = partial(torch.linalg.solve_triangular, factor, upper=False)
            analysis[start:end].index_copy_(1, place, factor.T.float().contiguous())
            analysis[start:end, others] = solve(rows[:, others].to(factor)).float()
            synthesis[start:end].index_copy_(
                1, place, solve(torch.eye(len(own)).to(factor)).float().contiguous()
            )
        return cls(torch.from_numpy(turns[columns]).to(device), analysis.T, synthesis.T)


def _add_change(
    change: torch.Tensor, terms: AllTerms, stats: InputStats, values: torch.Tensor, gradient: torch.Tensor
) -> None:
    own, x, g = terms[stats], stats.table(values), stats.table(gradient)
    if own.analysis is not None and own.synthesis is not None:
        x, g = product(x - stats.mean, own.analysis), product(g, own.synthesis)
    samples = len(change) if len(x) % len(change) == 0 else 1
    per_sample = (x * g).unflatten(0, (samples, len(x) // samples)).sum(1)
    change[:samples].index_add_(1, own.turns, per_sample.double())
