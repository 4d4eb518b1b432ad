"""Run a tape again, on other data, pausing wherever the caller likes."""

import copy
from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from secateur.data import Batch, tensors_in, with_tensors
from secateur.graph.tape import Op, Ref, Tape, execute, picked


class Program:
    """A tape's operators in the order to run them, and the values that each one is the last to need."""

    def __init__(self, tape: Tape, order: Sequence[int] | None = None) -> None:
        self.tape = tape
        self.order = order or range(len(tape.ops))
        self.constants = {
            number: value.constant if value.name else value.constant.clone()
            for number, value in enumerate(tape.values)
            if value.constant is not None
        }
        last_use = {
            v: index for index in self.order for v in (*tape.ops[index].inputs, *tape.ops[index].outputs)
        }
        self.spent: dict[int, list[int]] = {index: [] for index in self.order}
        for value in last_use.keys() - self.constants.keys() - set(tape.outputs):
            self.spent[last_use[value]].append(value)

    def bytes_before(self) -> dict[int, int]:
        """The activations that are held as each operator starts."""
        sizes = [prod(value.shape) * value.dtype.itemsize * value.live for value in self.tape.values]
        held, found = sum(sizes[value] for value in self.tape.inputs), {}
        for index in self.order:
            found[index] = held
            held += sum(sizes[v] for v in self.tape.ops[index].outputs)
            held -= sum(sizes[v] for v in self.spent[index])
        return found


class Run:
    """One batch on its way through a program."""

    def __init__(self, program: Program, batch: Batch) -> None:
        self.program = program
        self.values = dict(zip(program.tape.inputs, map(_own_copy, batch.inputs), strict=True))
        self._position = 0

    def __getitem__(self, value: int) -> torch.Tensor:
        return self.values[value] if value in self.values else self.program.constants[value]

    @property
    def next_op(self) -> int | None:
        order = self.program.order
        return order[self._position] if self._position < len(order) else None

    def output(self) -> Any:
        """Run to the end, and give what the model would."""
        self.until(None)
        return with_tensors(self.program.tape.returned, (self[value] for value in self.program.tape.outputs))

    def fork(self) -> Run:
        twin = copy.copy(self)
        twin.values = copy.deepcopy(self.values)  # some operators write in place
        return twin

    def keep_samples(self, kept: torch.Tensor) -> None:
        """Go on with these alone, if all that is held has a row for each sample and shares no memory."""
        values = self.values.values()
        are_apart = len({x.untyped_storage().data_ptr() for x in values}) == len(values)
        if kept.any() and are_apart and all(x.shape[:1] == kept.shape for x in values):
            self.values = {number: _own_copy(x[kept]) for number, x in self.values.items()}

    def until(self, index: int | None) -> None:
        """Stop before this operator, or at the end."""
        while self.next_op != index:
            self.step()

    def step(self, instead: dict[int, torch.Tensor] | None = None) -> list[torch.Tensor]:
        index = self.program.order[self._position]
        op = self.program.tape.ops[index]
        results = self.evaluate(op, instead)
        self.values.update(zip(op.outputs, results, strict=True))
        for value in self.program.spent[index]:
            del self.values[value]
        self._position += 1
        return results

    def evaluate(self, op: Op, instead: dict[int, torch.Tensor] | None = None) -> list[torch.Tensor]:
        """The results of `op`, with `instead` in place of those values."""

        def resolved(given: Any) -> Any:
            if type(given) is Ref:
                return instead[given.value] if instead and given.value in instead else self[given.value]
            return [resolved(item) for item in given] if type(given) is list else given

        if op.decision is not None and not op.func._schema.is_mutable:
            decided = [tensor.clone() for tensor in tensors_in(op.decision)]
            if len(op.outputs) > len(decided):  # topk, sort or max: the indices are decided, not the values
                decided.insert(0, picked(self[op.inputs[0]], decided[0], op["dim"]))
            return decided
        result = execute(op.func, {name: resolved(given) for name, given in op.arguments.items()})
        return [result] if type(result) is torch.Tensor else tensors_in(result)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A model may write to its input. Channels-last nearly halves the time of a convolution on a CPU."""
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.preserve_format)
