"""Fold the channels that go into those that stay, before the cut."""

import numpy as np
import torch
from torch import nn

from secateur.engine.products import product
from secateur.engine.statistics import Inflow, Inflows
from secateur.engine.weights import as_blocks, offsets
from secateur.graph import Graph
from secateur.graph.surgery import named_tensors


def fold(model: nn.Module, graph: Graph, inflows: Inflows, stays: np.ndarray) -> None:
    """In each reader, replace every lost channel by its best linear prediction from the others."""
    tensors, with_offset = named_tensors(model), offsets(graph)
    for inflow in inflows.values():
        layer, kept = inflow.layer, torch.from_numpy(stays[inflow.units]).to(inflow.mean.device)
        if layer is None or not inflow.mends or kept.all():
            continue
        # Row j of `mix` gives channel j, less its mean, in terms of the kept ones.
        mix = inflow.spread.new_zeros(len(kept), len(kept))
        mix[:, kept] = _prediction(inflow, kept).float()
        constant = (inflow.mean - mix @ inflow.mean).view(layer.groups, -1)
        blocks = mix.view(layer.groups, constant.shape[1], layer.groups, -1).diagonal(0, 0, 2)
        weight = as_blocks(tensors[layer.weight], layer)
        by_channel = weight.reshape(*weight.shape[:2], constant.shape[1], -1)
        if inflow.centred:
            with_offset[layer.weight].add(model, torch.einsum("goct,gc->go", by_channel, constant).flatten())
        weight.copy_(torch.einsum("goct,ckg->gokt", by_channel, blocks).reshape(weight.shape))


def takeover(inflow: Inflow, weight: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """What the kept channels should carry besides their own signal, as (all channels, kept channels).

    Some of each lost channel cannot be predicted from the kept ones. Where the reader's `weight` treats a
    kept channel much like it, that channel can carry the rest, if the layer that makes it is refitted so.
    """
    by_channel = weight.transpose(0, 1).flatten(1)
    likeness = product(by_channel, by_channel.T).double()
    likeness.diagonal().add_(0.01 * likeness.diagonal().mean() + 1e-30)
    prediction = _prediction(inflow, kept)
    weighted = prediction.T @ likeness
    best = torch.linalg.solve(weighted @ prediction, weighted).T
    best[kept] -= torch.eye(best.shape[1], device=best.device)
    return best.float()


def _prediction(inflow: Inflow, kept: torch.Tensor) -> torch.Tensor:
    """Each channel as a mix of the kept ones, by least squares."""
    rows = inflow.covariance()[kept]
    mix = rows.new_empty(len(kept), len(rows))
    mix[kept] = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    factor = torch.linalg.cholesky(rows[:, kept])
    weights = torch.cholesky_solve(rows[:, ~kept], factor)
    # The ridge shrinks even a perfect prediction. A second solve undoes that where the data are clear.
    ridge = (rows[:, kept].diagonal() - inflow.spread.diagonal()[kept].clamp(min=0))[:, None]
    mix[~kept] = (weights + torch.cholesky_solve(ridge * weights, factor)).T
    return mix
