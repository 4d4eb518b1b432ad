"""What a model's weights say about each channel of a group."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from secateur.engine.weights import norm_after
from secateur.graph import Graph, Group, Layer
from secateur.graph.parts import Axis
from secateur.graph.surgery import named_tensors
from secateur.graph.tape import Tape


def kernels(model: nn.Module, graph: Graph, group: Group, *, folded: bool = False) -> list[torch.Tensor]:
    """For each layer that produces the group, its weights as (channels, inputs, kernel positions).

    If `folded`, each filter is scaled as the batch norm after it scales its output.
    """
    tensors, found = named_tensors(model), []
    for tape, layer in _producers(graph, group):
        weight = tensors[layer.weight].detach()
        if layer.transposed:
            groups = len(layer.outputs) // weight.shape[1]
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        rows = weight.reshape(len(layer.outputs), weight.shape[1] if weight.ndim > 1 else 1, -1)
        if folded:
            rows = rows * _gain(tensors, tape, layer).view(-1, 1, 1)
        found.append(_by_channel(rows, group, layer.outputs).flatten(1, 2))
    return found


def filters(model: nn.Module, graph: Graph, group: Group, *, folded: bool = False) -> torch.Tensor:
    """A row for each channel: its filters in all the layers that produce it, end to end."""
    return torch.cat([block.flatten(1) for block in kernels(model, graph, group, folded=folded)], 1)


def l1_norms(model: nn.Module, graph: Graph, group: Group) -> np.ndarray:
    return filters(model, graph, group).abs().sum(1).cpu().numpy()


def scales(model: nn.Module, graph: Graph) -> dict[Group, np.ndarray]:
    """Each channel's |γ|, averaged over the batch norms that it passes. A group with none is absent."""
    tensors = named_tensors(model)
    total, count = np.zeros((2, len(graph.owners)))
    names = (
        route.tape.values[op["weight"]].name
        for route in graph.routes
        for op in route.tape.ops
        if op.name == "batch_norm" and op["weight"] is not None
    )
    for name in dict.fromkeys(names):
        if name in graph.tensors and (axis := graph.tensors[name][0]) is not None:
            np.add.at(total, axis, tensors[name].detach().abs().cpu().numpy())
            np.add.at(count, axis, 1)
    return {g: total[g.units] / count[g.units] for g in graph.groups if count[g.units].all()}


def _producers(graph: Graph, group: Group) -> Iterator[tuple[Tape, Layer]]:
    first_uses = set(graph.layers)
    for route in graph.routes:
        for layer in route.layers:
            if layer in first_uses and (group.positions(layer.outputs) >= 0).any():
                yield route.tape, layer


def _gain(tensors: dict[str, torch.Tensor], tape: Tape, layer: Layer) -> torch.Tensor:
    if (norm := norm_after(tape, layer)) is None:
        return tensors[layer.weight].new_ones(1)
    gain = (tensors[str(tape.values[norm["running_var"]].name)] + norm["eps"]).rsqrt()
    if norm["weight"] is None:
        return gain
    return gain * tensors[str(tape.values[norm["weight"]].name)].detach()


def _by_channel(rows: torch.Tensor, group: Group, axis: Axis) -> torch.Tensor:
    """(channels, rows of each, ...). A channel owns several rows after a depth multiplier, or a gate."""
    positions = group.positions(axis)
    order = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
    channel = positions[order]
    repeat = np.arange(len(order)) - np.searchsorted(channel, channel)
    table = rows.new_zeros(group.size, repeat.max() + 1, *rows.shape[1:])
    table[channel, repeat] = rows[order]
    return table
