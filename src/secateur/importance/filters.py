"""What a model's weights say about each channel of a group."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from secateur.graph import Graph, Group, Layer, Op, Tape, named_tensors
from secateur.graph.parts import Axis
from secateur.graph.weights import norm_after


def kernels(model: nn.Module, graph: Graph, group: Group, *, folded: bool = False) -> list[torch.Tensor]:
    """For each layer that produces the group, its weights as (channels, inputs, kernel positions).

    If `folded`, the batch norm after the layer is folded in, and each filter's bias follows as a block.
    """
    tensors, found = named_tensors(model), []
    for tape, layer in _producers(graph, group):
        weight = tensors[layer.weight].detach()
        if layer.transposed:
            groups = len(layer.outputs) // weight.shape[1]
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        rows = weight.reshape(len(layer.outputs), weight.shape[1] if weight.ndim > 1 else 1, -1)
        blocks = [rows]
        if folded:
            gain, bias = (x.view(-1, 1, 1) for x in _gain_and_bias(tensors, tape, layer))
            blocks = [rows * gain, bias]
        found += [_by_channel(block, group, layer.outputs).flatten(1, 2) for block in blocks]
    return found


def filters(model: nn.Module, graph: Graph, group: Group, *, folded: bool = False) -> torch.Tensor:
    """A row for each channel: its filters in all the layers that produce it, end to end."""
    return torch.cat([block.flatten(1) for block in kernels(model, graph, group, folded=folded)], 1)


def l1_norms(model: nn.Module, graph: Graph, group: Group) -> np.ndarray:
    return filters(model, graph, group).abs().sum(1).cpu().numpy()


def scales(
    model: nn.Module, graph: Graph, given: dict[Layer, torch.Tensor] | None = None
) -> dict[Group, np.ndarray]:
    """Each channel's |γ|. A group with no batch norm is absent.

    Several norms' scales add in quadrature, as the branches of a residual stream do.
    `given` holds the scales of batch norms that are not in the graph.
    """
    tensors = named_tensors(model)
    total, count = np.zeros((2, len(graph.owners)))
    names = (
        path.tape.values[op["weight"]].name
        for path in graph.paths
        for op in path.tape.ops
        if op.name == "batch_norm" and op["weight"] is not None
    )
    found = [
        (graph.tensors[name][0], tensors[name]) for name in dict.fromkeys(names) if name in graph.tensors
    ]
    for axis, scale in found + [(layer.outputs, scale) for layer, scale in (given or {}).items()]:
        if axis is not None:
            np.add.at(total, axis, scale.detach().double().square().cpu().numpy())
            np.add.at(count, axis, 1)
    return {g: np.sqrt(total[g.units]) for g in graph.groups if count[g.units].all()}


def _producers(graph: Graph, group: Group) -> Iterator[tuple[Tape, Layer]]:
    first_uses = set(graph.layers)
    for path in graph.paths:
        for layer in path.layers:
            if layer in first_uses and (group.positions(layer.outputs) >= 0).any():
                yield path.tape, layer


def _gain_and_bias(
    tensors: dict[str, torch.Tensor], tape: Tape, layer: Layer
) -> tuple[torch.Tensor, torch.Tensor]:
    def argument(op: Op, name: str, absent: float) -> torch.Tensor:
        stored = None if op[name] is None else tape.values[op[name]].name
        return tensors[stored].detach() if stored else ones * absent

    ones = tensors[layer.weight].new_ones(len(layer.outputs))
    bias = argument(tape.ops[layer.op], "bias", 0)
    if (norm := norm_after(tape, layer)) is None:
        return ones, bias
    gain = argument(norm, "weight", 1) * (argument(norm, "running_var", 1) + norm["eps"]).rsqrt()
    return gain, gain * (bias - argument(norm, "running_mean", 0)) + argument(norm, "bias", 0)


def _by_channel(rows: torch.Tensor, group: Group, axis: Axis) -> torch.Tensor:
    """(channels, rows of each, ...). A channel owns several rows after a depth multiplier, or a gate."""
    positions = group.positions(axis)
    order = np.argsort(positions, kind="stable")[(positions < 0).sum() :]
    channel = positions[order]
    repeat = np.arange(len(order)) - np.searchsorted(channel, channel)
    table = rows.new_zeros(group.size, repeat.max() + 1, *rows.shape[1:])
    table[channel, repeat] = rows[order]
    return table
