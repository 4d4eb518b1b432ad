"""Bring a map's channels to like ranges, without changing what the model computes (Nagel et al. 2019).

A map has one scale, which its loudest channel sets. But σ(s · x) = s · σ(x) for a ReLU, so a layer can make a
quiet channel louder if its consumers undo that. As in SmoothQuant (Xiao et al. 2023), it goes part of the
way, since those consumers' weights grow less alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from secateur import distributed
from secateur.calibration import Calibration
from secateur.graph import ExecutionPath, Layer, Run, as_blocks, copy_of, named_tensors
from secateur.graph.weights import norm_after

_HOMOGENEOUS = ("relu", "leaky_relu", "max_pool2d")
_STRENGTH = 0.5
_QUIETEST = 1 / 64
"""Of the loudest. A channel that is quieter on the samples may be loud on others."""


@dataclass(frozen=True)
class _Link:
    scaled: list[str]
    """The tensors that have a row for each channel, and scale it."""
    consumers: list[Layer]


@torch.no_grad()
def equalised(calibration: Calibration) -> nn.Module:
    model, path = copy_of(calibration.original), calibration.graph.path
    links = list(_links(path)) if len(calibration.graph.paths) == 1 else []
    peaks = {x.consumers[0]: torch.zeros(x.consumers[0].inputs.size) for x in links}
    for recorded in calibration.passes(calibration.samples) if links else ():
        run = Run(recorded.program, recorded.batch)
        for layer in sorted(peaks, key=lambda x: x.op):
            run.until(layer.op)
            values = run[recorded.program.tape.ops[layer.op].inputs[0]].movedim(layer.dim, -1)
            peaks[layer] = peaks[layer].maximum(values.flatten(0, -2).abs().amax(0).cpu())
    tensors = named_tensors(model)
    for link in links:
        peak = torch.from_numpy(np.max(distributed.gathered(peaks[link.consumers[0]].numpy()), 0))
        gain = (peak / peak.max()).nan_to_num(1).clamp(min=_QUIETEST).to(calibration.device) ** -_STRENGTH
        for name in link.scaled:
            tensors[name].movedim(0, -1).mul_(gain)
        for layer in link.consumers:
            blocks = as_blocks(tensors[layer.weight], layer)
            blocks.div_(gain.view(layer.groups, 1, -1, *[1] * (blocks.ndim - 3)))
    return model


def _links(path: ExecutionPath) -> Iterator[_Link]:
    tape = path.tape

    def own(op: int, *arguments: str) -> list[str] | None:
        """Their names, if nothing else uses them."""
        values = [value for name in arguments if (value := tape.ops[op][name]) is not None]
        names = [name for x in values if (name := tape.values[x].name) and tape.sole_user(x) == op]
        return names if len(names) == len(values) and tape.ops[op]["weight"] is not None else None

    plain = {x.op: x for x in path.layers if x.direct and not x.transposed and own(x.op, "weight")}
    for layer in plain.values():
        last = tape.maker[norm.outputs[0]] if (norm := norm_after(tape, layer)) else layer.op
        value, scaled = tape.ops[last].outputs[0], own(last, "weight", "bias")
        while (user := tape.sole_user(value)) is not None and tape.ops[user].name in _HOMOGENEOUS:
            if tape.ops[user].name == "max_pool2d" and layer.dim != -3:
                break
            value = tape.ops[user].outputs[0]
        users = tape.users.get(value, [])
        are_layers = all(
            x in plain and plain[x].dim == layer.dim and tape.ops[x].inputs[0] == value for x in users
        )
        if scaled and users and are_layers and value not in tape.outputs:
            yield _Link(scaled, [plain[user] for user in users])
