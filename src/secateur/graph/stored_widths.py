"""Which of a model's own numbers repeat which widths.

A number that `forward` reads is found by experiment. Where a trial cut fails at an operator, each number that
was just read and equals one of that operator's sizes is a hypothesis, which another trial then tests.

No trial can show what only a later call reads, such as `num_features`. There the value and the name decide,
and `forward` cannot be harmed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np
from torch import nn

from secateur.graph.attributes import Attribute, Keys, numbers_of
from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import FIXED, Axis, ExecutionPath
from secateur.graph.rules import rule_for
from secateur.graph.rules.indexing import split
from secateur.graph.tape import Op, Tape

_RECENT_READS = 12
_MOST_HYPOTHESES = 6
_WIDTH = re.compile(r"(^|_)(c\d?|c_|chs?|chans?|channels?|dims?|features|filters|hidden_size)$|planes$")
_INPUT = re.compile(r"(^|_)in(put)?(_|$|planes)|^c1$")
_OUTPUT = re.compile(r"(^|_)out|^c2$")
_GROUPS = ("groups", "g")


class Binding(NamedTuple):
    """The number read under these keys is the size of a dimension of one of an operator's tensors."""

    keys: Keys
    tensor: int
    """Among its outputs, and then its inputs."""
    dim: int


class StoredWidths:
    def __init__(self, model: nn.Module, tapes: list[Tape]) -> None:
        self._modules, self._tapes = dict(model.named_modules()), tapes
        self._numbers = {name: numbers_of(module) for name, module in self._modules.items()}
        self.bindings: dict[str, frozenset[Binding]] = defaultdict(frozenset)
        """By an operator's line. They hold for every call from it."""

    def hypotheses(self, path: ExecutionPath, index: int) -> Iterator[frozenset[Binding]]:
        """For each result, a number that gives its size; or else one for an input's, as in an assertion."""
        op, numbers = path.tape.ops[index], self._recent(path.tape, index)
        sizes = [
            (tensor, dim, len(axis))
            for tensor, value in enumerate(_tensors(op))
            for dim, axis in enumerate(path.axes[value])
            if axis is not None and axis.ndim == 1
        ]
        results, inputs = list[list[Binding]](), list[tuple[Binding, ...]]()
        for tensor, dim, size in sizes:
            fitting = dict.fromkeys(
                Binding(x.keys, tensor, dim) for x, number in numbers.items() if number == size
            )
            if tensor >= len(op.outputs):
                inputs += zip(fitting, strict=True)
            elif fitting:  # a list's items most likely go with the results in order
                results.append(sorted(fitting, key=lambda x: x.keys[1:] != (x.tensor,)))
        known = self.bindings[str(op)]
        found = (known.union(x) for x in chain(product(*results), inputs))
        return islice((x for x in found if x != known), _MOST_HYPOTHESES)

    def link(self, builder: DependencyBuilder, paths: list[ExecutionPath]) -> dict[Attribute, Axis]:
        """The axis that each number follows. One that gives several sizes keeps them equal."""
        places: dict[Attribute, dict[bytes, Axis]] = defaultdict(dict)
        for path in paths:
            for attribute, axis in self._bound(path):
                places[attribute][axis.tobytes()] = axis
        for attribute, axes in places.items():
            if len(axes) > 1:
                builder.balance(axes.values(), f"{attribute.module}.{attribute.keys[0]}".lstrip("."))
        return {attribute: next(iter(axes.values())) for attribute, axes in places.items()}

    def unread(self, path: ExecutionPath) -> dict[Attribute, Axis]:
        read = {(module, name) for tape in self._tapes for _, module, name in tape.reads}
        spans = {"": range(len(path.tape.ops))} | {call.module: call.ops for call in path.tape.calls}
        return {
            Attribute(module, keys): axis
            for module, ops in spans.items()
            for keys, number in self._numbers[module].items()
            if (module, keys[0]) not in read
            for axis in islice((x for x in self._meant(path, module, keys, ops) if len(x) == number), 1)
            if axis.any()
        }

    def _recent(self, tape: Tape, index: int) -> dict[Attribute, int]:
        reads = dict.fromkeys(
            (module, name) for place, module, name in reversed(tape.reads) if place <= index
        )
        return {
            Attribute(module, keys): number
            for module, name in islice(reads, _RECENT_READS)
            for keys, number in self._numbers[module].items()
            if keys[0] == name
        }

    def _bound(self, path: ExecutionPath) -> Iterator[tuple[Attribute, Axis]]:
        for index, op in enumerate(path.tape.ops):
            for keys, tensor, dim in sorted(self.bindings.get(str(op), ()), key=repr):
                values, numbers = _tensors(op)[tensor:], self._recent(path.tape, index)
                attribute = next((x for x in numbers if x.keys == keys), None)
                if (
                    attribute
                    and values
                    and path.tape.values[values[0]].shape[dim:][:1] == (numbers[attribute],)
                ):
                    axis = path.axes[values[0]][dim]
                    yield attribute, np.full(numbers[attribute], FIXED) if axis is None else axis

    def _meant(self, path: ExecutionPath, module: str, keys: Keys, ops: range) -> list[Axis]:
        """The axes within a module that a name may mean, the likeliest first."""
        name = [key for key in keys if isinstance(key, str)][-1]
        if name not in _GROUPS and not _WIDTH.search(name):
            return []
        if len(keys) == 3:  # a table's row, as in timm's `feature_info`, is about the submodule that it names
            row = vars(self._modules[module])[str(keys[0])][keys[1]]
            named = {
                f"{module}.{x}".lstrip(".")
                for x in (row.values() if type(row) is dict else ())
                if type(x) is str
            }
            return _axes(path, (call.output for call in path.tape.calls if call.module in named))
        layers = [layer for layer in path.layers if layer.op in ops]
        if name in _GROUPS:
            return [layer.inputs for layer in layers if layer.depthwise]
        calls = [call for call in path.tape.calls if call.module == module]
        if _INPUT.search(name):
            return [
                *(x.inputs for x in layers),
                *_axes(path, (call.inputs[0] for call in calls if call.inputs)),
            ]
        if _OUTPUT.search(name):
            return [*(x.outputs for x in reversed(layers)), *_axes(path, (call.output for call in calls))]
        inner = {
            index
            for call in path.tape.calls
            if call.module.startswith(f"{module}.".lstrip("."))
            for index in call.ops
        }
        splits = (op for index in ops if index not in inner and rule_for(op := path.tape.ops[index]) is split)
        parts = [axis for op in splits if (axis := path.axes[op.outputs[0]][op["dim"]]) is not None]
        results = [call.output for call in calls] if module else path.tape.outputs
        return [
            *parts,
            *_axes(path, results),
            *(x.inputs for x in reversed(layers)),
            *(x.outputs for x in reversed(layers)),
        ]


def _tensors(op: Op) -> list[int]:
    return [*op.outputs, *op.inputs]


def _axes(path: ExecutionPath, values: Iterable[int | None]) -> list[Axis]:
    """Where their channels may be. Those that stay count, since a number that means them must stay too."""
    return [
        np.full(shape[dim], FIXED) if (axis := path.axes[value][dim]) is None else axis
        for value in values
        if value is not None and len(shape := path.tape.values[value].shape) > 1
        for dim in sorted((1, -1), key=lambda dim: path.axes[value][dim] is None)
    ]
