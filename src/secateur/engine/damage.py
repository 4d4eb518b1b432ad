"""How far the model's output moves as each group loses more and more channels.

Cutting and running the model for each group and width would take thousands of passes. To first order, the
output moves by the gradient times the part of the lost channels that their readers cannot predict. In the
order of removal that part splits into one uncorrelated term per channel, so a single backward pass gives
every point of every curve.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from secateur import distributed
from secateur.data import Samples
from secateur.engine.calibration import Calibration
from secateur.engine.products import product
from secateur.engine.statistics import Inflow, Inflows, require_finite, watch
from secateur.graph import Graph, Group
from secateur.progress import track

_OUTLASTS_ALL_LAYERS = 0.2


def damage_curves(
    calibration: Calibration, samples: Samples, inflows: Inflows, orders: list[np.ndarray]
) -> list[np.ndarray]:
    """For each group, the squared relative change of the output after 0, 1, 2... removals.

    `samples` must not be those that `inflows` came from: on those, a wide layer can predict anything.
    This lightens `inflows`, so `orders` cannot be found from them again.
    """
    graph, device = calibration.graph, calibration.device
    turn = np.zeros(len(graph.owners), int)
    for group, order in zip(graph.groups, orders, strict=True):
        turn[group.units[order]] = group.units
    terms = {inflow: _Terms.of(inflow, graph, turn) for inflow in inflows.values()}
    for inflow in inflows.values():
        inflow.lighten()
    sizes = [1, *(group.size for group in graph.groups)]
    total, seen = torch.zeros(len(turn), dtype=torch.float64, device=device), 0
    count = len(samples.spans(calibration.batch_size))
    for one in track(calibration.passes(samples), "Measuring damage", count):
        change = total.new_zeros(one.batch.size, len(turn))
        watch(one, inflows, partial(_add_change, change, terms))
        total += torch.cat([own.cumsum(1) for own in change.split(sizes, 1)], 1).square().sum(0)
        seen += one.batch.size
    require_finite(distributed.total(total))
    mean = total.cpu().numpy() / max(1, sum(distributed.gathered(seen)))
    return [np.append(0, mean[group.units]) for group in graph.groups]


def lasting_shares(graph: Graph) -> list[float]:
    """How much of each group's damage is likely to outlast the repair: each later refit undoes some."""
    depths: dict[Group, list[float]] = {group: [] for group in graph.groups}
    for place, layer in enumerate(graph.layers, 1):
        for group in [] if layer.depthwise else graph.groups_on(layer.inputs):
            depths[group].append(place / len(graph.layers))
    return [_OUTLASTS_ALL_LAYERS ** (1 - np.mean(own or [1])) for own in depths.values()]


@dataclass(frozen=True)
class _Terms:
    """Term k is (channels · analysis[:, k]) times (gradient · synthesis[:, k]), and counts from turn k."""

    turns: torch.Tensor
    analysis: torch.Tensor | None = None
    synthesis: torch.Tensor | None = None

    @classmethod
    def of(cls, inflow: Inflow, graph: Graph, turn: np.ndarray) -> "_Terms":
        turns, device = turn[inflow.units], inflow.mean.device
        if not inflow.mends:
            return cls(torch.from_numpy(turns).to(device))
        columns = np.argsort(turns, kind="stable")[(turns == 0).sum() :]
        analysis, synthesis = [], []
        for part in np.split(columns, np.flatnonzero(np.diff(graph.owners[inflow.units[columns]])) + 1):
            rows = inflow.precision[part].double()
            factor = torch.linalg.cholesky(rows[:, part])
            identity = torch.eye(len(inflow.units), dtype=rows.dtype, device=device)[part]
            analysis.append(torch.linalg.solve_triangular(factor, rows, upper=False))
            synthesis.append(torch.linalg.solve_triangular(factor, identity, upper=False))
        return cls(
            torch.from_numpy(turns[columns]).to(device),
            *(torch.cat(x).T.float() for x in (analysis, synthesis)),
        )


def _add_change(
    change: torch.Tensor,
    terms: dict[Inflow, _Terms],
    inflow: Inflow,
    values: torch.Tensor,
    gradient: torch.Tensor | None,
) -> None:
    assert gradient is not None
    own, x, g = terms[inflow], inflow.table(values), inflow.table(gradient)
    if own.analysis is not None and own.synthesis is not None:
        x, g = product(x - inflow.mean, own.analysis), product(g, own.synthesis)
    samples = len(change) if len(x) % len(change) == 0 else 1
    per_sample = (x * g).unflatten(0, (samples, len(x) // samples)).sum(1)
    change[:samples].index_add_(1, own.turns, per_sample.double())
