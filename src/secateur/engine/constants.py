"""Hand the constant output of removed channels on to the layers that read them."""

import torch
from torch import nn

from secateur.engine.calibration import Calibration
from secateur.engine.statistics import gather
from secateur.engine.weights import as_blocks, offsets
from secateur.graph import Plan, apply_cut
from secateur.graph.surgery import copy_of, named_tensors


def cut_keeping_constants(calibration: Calibration, plan: Plan) -> nn.Module:
    """The model that `plan` leaves, with each lost channel's mean in the offsets of its readers.

    A channel whose batch-norm scale is zero gives its activation of β everywhere, and that is its mean.
    """
    graph, model = calibration.graph, copy_of(calibration.original)
    tensors, with_offset, stays = named_tensors(model), offsets(graph), graph.survivors(plan)
    for inflow in gather(calibration, calibration.samples, gradients=False).values():
        if (layer := inflow.layer) is not None and inflow.centred:
            lost = (inflow.mean * torch.from_numpy(~stays[inflow.units]).to(inflow.mean)).view(
                layer.groups, -1
            )
            weight = as_blocks(tensors[layer.weight], layer)
            by_channel = weight.reshape(*weight.shape[:2], lost.shape[1], -1)
            with_offset[layer.weight].add(model, torch.einsum("goct,gc->go", by_channel, lost).flatten())
    return apply_cut(model, graph.cut(plan))
