"""Split a layer in two, with few channels between the halves (Jaderberg et al. 2014; Tai et al. 2016).

See a convolution's weights as a matrix M, with a row for each (kernel row, input) and a column for each
(kernel column, output). Any M = PQ is then a k×1 convolution followed by a 1×k one, and the rank is the
number of channels between them. For a 1×1 or linear layer, that is plain low rank.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn.utils import skip_init

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph import Graph, Layer, plain_copy, try_out
from secateur.graph.record import record
from secateur.graph.slicing import slice_tensors
from secateur.transforms.base import Transform, require, those_that_work

_LEAST_RANK = 4


@dataclass(frozen=True)
class Factorise(Transform):
    """The halves' weights are placeholders, until a refit or a saved file gives them theirs."""

    fields: ClassVar = {"ranks": dict}

    ranks: dict[str, int] = field(default_factory=dict)
    """Of the submodules that become an `nn.Sequential` of two."""

    def apply(self, model: nn.Module) -> nn.Module:
        if not self.ranks:
            return model
        result = slice_tensors(model, {}, share_uncut=True)
        modules: dict[str, Any] = dict(result.named_modules())
        for name, rank in self.ranks.items():
            layer: Any = name and modules.get(name)
            if not (_is_plain(layer) and rank <= min(matrix_shape(layer.weight.shape))):
                raise SecateurError(f"the plan splits {name}, but {type(model).__name__} has no such layer")
            result.set_submodule(name, _halves(layer, rank))
        return result

    def to_json(self) -> dict[str, Any]:
        return {"ranks": dict(self.ranks)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        are_ranks = all(type(rank) is int and rank > 0 for rank in record["ranks"].values())
        require(are_ranks, "ranks must map layers to positive whole numbers")
        return cls(record["ranks"])


def kernel_of(shape: tuple[int, ...]) -> tuple[int, int]:
    """From the shape of a weight. A linear layer's is 1×1."""
    return (shape[2], shape[3]) if len(shape) == 4 else (1, 1)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    height, width = kernel_of(shape)
    return height * shape[1], width * shape[0]


def break_even_rank(shape: tuple[int, ...]) -> int:
    """The least at which the halves have as many weights as the layer."""
    rows, columns = matrix_shape(shape)
    return -(-rows * columns // (rows + columns))


def as_matrix(weight: torch.Tensor) -> torch.Tensor:
    kernels = weight.reshape(*weight.shape[:2], *kernel_of(weight.shape))
    return kernels.permute(2, 1, 3, 0).reshape(matrix_shape(weight.shape))


def as_weight(matrix: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The inverse of `as_matrix`. It also gives P and Q the shapes of their halves."""
    height, width = kernel_of(shape)
    return matrix.reshape(height, shape[1], width, shape[0]).permute(3, 1, 0, 2).reshape(shape)


def half_geometries(layer: Any, kernel: tuple[int, int]) -> list[dict[str, Any]]:
    """Each half's kernel size, stride, padding and dilation. `layer[name]` gives the whole one's."""

    def shared_out(given: Any, neutral: int) -> list[Any]:
        if isinstance(given, str):
            return [given, given]
        rows, columns = given[0], given[-1]
        # With no taps along a row, the first half can skip the columns too.
        return [(rows, columns), (neutral,) * 2] if kernel[1] == 1 else [(rows, neutral), (neutral, columns)]

    neutrals = {"stride": 1, "padding": 0, "dilation": 1}
    parts = {name: shared_out(layer[name], neutral) for name, neutral in neutrals.items()}
    parts["kernel_size"] = shared_out(kernel, 1)
    return [{name: pair[half] for name, pair in parts.items()} for half in range(2)]


def find_factorable(model: nn.Module, graph: Graph, example: Batch) -> list[Layer]:
    """Plain layers that run once, and that the model still runs with if they are split.

    The last layer stays whole, so that a head can be replaced as before.
    """
    path, modules = graph.path, dict(model.named_modules())
    if len(graph.paths) > 1 or path.tape.dynamic:
        return []
    tape, names = path.tape, Counter(map(id, dict(model.named_modules(remove_duplicate=False)).values()))
    calls = {call.ops.start: call.module for call in reversed(tape.calls) if len(call.ops) == 1}
    candidates = [
        layer
        for layer in path.layers[:-1]
        if calls.get(layer.op) == layer.name and tape.sole_user(tape.ops[layer.op]["weight"]) == layer.op
        if _is_plain(module := modules[layer.name]) and names[id(module)] == 1
        if break_even_rank(module.weight.shape) > _LEAST_RANK
        if not any(layer.weight.startswith(f"{name}.") for name in graph.ignored)
    ]

    def runs_split(layers: list[Layer]) -> bool:
        """A parent's `forward` may read a layer's weights, or treat it by its type."""
        split, doubled = Factorise({x.name: _LEAST_RANK for x in layers}).apply(model), {x.op for x in layers}
        expected = [op.func for index, op in enumerate(tape.ops) for _ in range(1 + (index in doubled))]
        try:
            try_out(plain_copy(split), example.copy(), "data")  # a recording turns PyTorch's fast paths off
        except SecateurError, AttributeError:
            return False
        return [op.func for op in record(split, example).ops] == expected

    return those_that_work(candidates, runs_split)


def _is_plain(layer: Any) -> bool:
    is_dense = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    return (is_dense or type(layer) is nn.Linear) and not (layer._forward_hooks or layer._forward_pre_hooks)


def _halves(layer: Any, rank: int) -> nn.Sequential:
    weight = layer.weight
    geometries = half_geometries(vars(layer), kernel_of(weight.shape)) if weight.ndim == 4 else [{}, {}]
    like = {"bias": False, "device": weight.device, "dtype": weight.dtype}
    first = skip_init(type(layer), weight.shape[1], rank, **geometries[0], **like)
    second = skip_init(type(layer), rank, weight.shape[0], **geometries[1], **like)
    second.bias = layer.bias
    for half, values in ((first, weight.detach().flatten()), (second, weight.detach().flatten().flip(0))):
        # An exporter would store equal tensors once, and a timing would then meet fewer cache misses.
        half.weight.data.copy_(values[: half.weight.numel()].view_as(half.weight))
        half.weight.requires_grad_(weight.requires_grad)
    return nn.Sequential(first, second).train(layer.training)
