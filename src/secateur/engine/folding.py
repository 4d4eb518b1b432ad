"""Fold the channels that go into those that stay, before the cut."""

import numpy as np
import torch
from torch import nn

from secateur.engine.statistics import Inflows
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
        covariance = inflow.covariance()
        # Row j of `mix` gives channel j, less its mean, in terms of the kept ones.
        mix = torch.diag(kept.double())
        mix[(~kept).nonzero(), kept.nonzero()[:, 0]] = torch.cholesky_solve(
            covariance[kept][:, ~kept], torch.linalg.cholesky(covariance[kept][:, kept])
        ).T
        constant = (inflow.mean - mix.float() @ inflow.mean).view(layer.groups, -1)
        blocks = mix.float().view(layer.groups, constant.shape[1], layer.groups, -1).diagonal(0, 0, 2)
        weight = as_blocks(tensors[layer.weight], layer)
        by_channel = weight.reshape(*weight.shape[:2], constant.shape[1], -1)
        if inflow.centred:
            with_offset[layer.weight].add(model, torch.einsum("goct,gc->go", by_channel, constant).flatten())
        weight.copy_(torch.einsum("goct,ckg->gokt", by_channel, blocks).reshape(weight.shape))
