"""Let the channels K that stay stand in for those that go, before the cut (as in Kim et al. 2020).

    minimise E‖x − (M x[K] + b)‖²,  so  M = C[:,K] C[K,K]⁻¹

with C the covariance of a consumer's inputs x. Its weights W become W M, and its offset gains W b.
"""

import numpy as np
import torch
from torch import nn

from secateur.calibration import Calibration, InputStats, Statistics, collect_statistics
from secateur.calibration.products import product
from secateur.graph import Graph, Selection, as_blocks, copy_of, named_tensors, offsets


class Compensator:
    """Cuts a model and compensates. One pass over the data serves every cut."""

    def __init__(self, calibration: Calibration) -> None:
        self._model, self._graph = calibration.original, calibration.graph
        self._statistics = collect_statistics(calibration, calibration.samples)

    def __call__(self, selection: Selection) -> nn.Module:
        model = copy_of(self._model)
        compensate(model, self._graph, self._statistics, self._graph.survivors(selection))
        return self._graph.sliced(model, selection, share_uncut=True)


def keep_means(calibration: Calibration, selection: Selection) -> nn.Module:
    """The cut model, with only each lost channel's mean handed on, to the offsets of its consumers.

    A channel whose batch-norm scale is zero gives its activation of β everywhere, and that is its mean.
    """
    graph, model = calibration.graph, copy_of(calibration.original)
    tensors, with_offset, stays = named_tensors(model), offsets(graph), graph.survivors(selection)
    for stats in collect_statistics(calibration, calibration.samples).values():
        if (layer := stats.layer) is not None and stats.centred:
            lost = stats.mean * torch.from_numpy(~stays[stats.units]).to(stats.mean)
            with_offset[layer.weight].add(model, _response(as_blocks(tensors[layer.weight], layer), lost))
    return graph.sliced(model, selection)


def compensate(model: nn.Module, graph: Graph, statistics: Statistics, stays: np.ndarray) -> None:
    """In each consumer, replace every lost channel by its best linear prediction from the others."""
    tensors, with_offset = named_tensors(model), offsets(graph)
    for stats in statistics.values():
        layer, kept = stats.layer, torch.from_numpy(stays[stats.units]).to(stats.mean.device)
        if layer is None or not stats.can_compensate or kept.all():
            continue
        # Row j of `mix` gives lost channel j, less its mean, in terms of the kept ones.
        mix, weight = _prediction(stats, kept).float()[~kept], as_blocks(tensors[layer.weight], layer)
        if stats.centred:
            unexplained = torch.zeros_like(stats.mean).masked_scatter_(
                ~kept, stats.mean[~kept] - mix @ stats.mean[kept]
            )
            with_offset[layer.weight].add(model, _response(weight, unexplained))
        by_channel = weight.reshape(*weight.shape[:2], len(kept) // layer.groups, -1).clone()
        # Each group of a grouped layer loses as many, and predicts them from its own.
        blocks = mix.view(layer.groups, -1, layer.groups, mix.shape[1] // layer.groups).diagonal(0, 0, 2)
        rows = by_channel.transpose(1, 2)
        lost = rows[~kept.view(layer.groups, -1)].unflatten(0, (layer.groups, -1))
        rows[kept.view(layer.groups, -1)] += torch.einsum("gcot,ckg->gkot", lost, blocks).flatten(0, 1)
        weight.copy_(by_channel.reshape(weight.shape))


def merge_channels(stats: InputStats, weight: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """What the kept channels should carry besides their own signal, as (all channels, kept channels).

    Some of each lost channel cannot be predicted from the kept ones. Where the consumer's `weight` treats a
    kept channel much like it, that channel can carry the rest, if the layer that makes it is refitted so.
    """
    by_channel = weight.transpose(0, 1).flatten(1)
    likeness = product(by_channel, by_channel.T).double()
    likeness.diagonal().add_(stats.config.merge_damping * likeness.diagonal().mean() + 1e-30)
    prediction = _prediction(stats, kept).double()
    weighted = prediction.T @ likeness
    best = torch.linalg.solve(weighted @ prediction, weighted).T
    best[kept] -= torch.eye(best.shape[1], device=best.device)
    return best.float()


def _response(weight: torch.Tensor, constant: torch.Tensor) -> torch.Tensor:
    """Each output's, to an input that is this constant in each channel."""
    by_channel = weight.reshape(*weight.shape[:2], len(constant) // len(weight), -1)
    return torch.einsum("goct,gc->go", by_channel, constant.view(len(weight), -1)).flatten()


def _prediction(stats: InputStats, kept: torch.Tensor) -> torch.Tensor:
    """Each channel as a mix of the kept ones, by least squares."""
    rows = stats.damped_covariance()[kept]
    mix = rows.new_empty(len(kept), len(rows))
    mix[kept] = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    factor = torch.linalg.cholesky(rows[:, kept])
    weights = torch.cholesky_solve(rows[:, ~kept], factor)
    # The ridge shrinks even a perfect prediction. A second solve undoes that where the data are clear.
    ridge = (rows[:, kept].diagonal() - stats.covariance.diagonal()[kept].clamp(min=0))[:, None]
    mix[~kept] = (weights + torch.cholesky_solve(ridge * weights, factor)).T
    return mix
