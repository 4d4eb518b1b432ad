"""A layer's weights as matrices, and the place where a constant can be added to its output."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from secateur.graph.channels import Graph
from secateur.graph.copies import named_tensors
from secateur.graph.parts import Layer
from secateur.graph.tape import Op, Tape


def as_blocks(weight: torch.Tensor, layer: Layer) -> torch.Tensor:
    """A view of the weight as (groups, outputs, inputs, *kernel)."""
    blocks = weight.detach().unflatten(0, (layer.groups, -1))
    return blocks.transpose(1, 2) if layer.transposed else blocks


def norm_after(tape: Tape, layer: Layer) -> Op | None:
    """The batch norm that takes this layer's output and nothing else's."""
    user = tape.sole_user(tape.ops[layer.op].outputs[0])
    if user is None or (op := tape.ops[user]).name != "batch_norm" or op["training"]:
        return None
    on_channels = len(tape.values[op["input"]].shape) + layer.dim == 1
    own = all(tape.values[value].name and tape.sole_user(value) == user for value in op.inputs[1:])
    return op if on_channels and own else None


@dataclass(frozen=True)
class Offset:
    """A bias, or the running mean of the batch norm that follows."""

    tensor: str
    sign: int

    def add(self, model: nn.Module, amount: torch.Tensor) -> None:
        tensor = named_tensors(model)[self.tensor].detach()
        tensor += self.sign * amount.to(tensor)


def offsets(graph: Graph) -> dict[str, Offset]:
    """By weight name, for the layers that have one."""
    found = {}
    for path in graph.paths:
        tape, uses = path.tape, Counter(layer.weight for layer in path.layers)
        for layer in path.layers:
            op = tape.ops[layer.op]
            if layer.transposed and layer.dim < -1:  # its outputs see different parts of the kernel
                continue
            if op["bias"] is not None and (name := tape.values[op["bias"]].name):
                found[layer.weight] = Offset(name, 1)
            elif (norm := norm_after(tape, layer)) and uses[layer.weight] == 1:
                found[layer.weight] = Offset(str(tape.values[norm["running_mean"]].name), -1)
    return found
