"""Run many variants of a model on the same samples, each from the first operator in which it differs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples
from secateur.graph.record import record
from secateur.graph.replay import Program, Run
from secateur.graph.tape import Tape

CACHED_BYTES = 1 << 30
"""Batches that do not fit run from the start."""


@dataclass(frozen=True)
class _Paused:
    batch: Batch
    signature: Any
    run: Run

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in (*self.batch.inputs, *self.run.values.values()))


class Trials:
    """A model must not change once it has been seen here."""

    def __init__(self, samples: Samples, batch_size: int) -> None:
        self._samples, self._spans = samples, samples.spans(batch_size)
        self._paused: dict[int, _Paused] = {}
        self._stand_ins: dict[Any, tuple[Batch, Any]] = {}
        self._programs: WeakKeyDictionary[nn.Module, dict[Any, Program | None]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._spans)

    def outputs(
        self, model: nn.Module, parent: nn.Module, chosen: torch.Tensor | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """The output tensors and the target of each of this process's batches.

        The activations that `model` shares with `parent` are kept for the next variant.
        Outputs may be left out for the samples that are not `chosen`.
        """
        device, shared = next(model.parameters()).device, cache(_shared_operators)
        room = CACHED_BYTES // distributed.world_size()
        missing = (span for place, span in enumerate(self._spans) if place not in self._paused)
        fresh = self._samples.stream([self._samples.indices[span].tolist() for span in missing])
        for place in range(len(self)):
            paused = self._paused.pop(place, None)
            batch = paused.batch if paused else next(fresh).to(device)
            signature = paused.signature if paused else batch.signature
            if chosen is not None and paused and not chosen[self._spans[place]].any():
                self._paused[place], room = paused, room - paused.bytes
                yield None, batch.target
                continue
            program, parents = (self._program(x, batch, signature) for x in (model, parent))
            if program is None or parents is None:
                with torch.no_grad():
                    output = batch.map_inputs(torch.clone).run(model)
                yield output, batch.target
                continue
            with torch.no_grad():
                run = paused.run if paused else Run(program, batch)
                if (run.next_op or 0) > min(shared(x, program) for x in (run.program, parents)):
                    run = Run(program, batch)
                run.program = program
                run.until(shared(parents, program))
                paused = _Paused(batch, signature, run)
                if (room := room - paused.bytes) >= 0:
                    self._paused[place], run = paused, run.fork()
                if chosen is not None and self._stand_ins[signature][1] is None:
                    run.keep_samples(chosen[self._spans[place]].to(device))
                run.until(None)
            yield [run[value] for value in program.tape.outputs], batch.target

    def _program(self, model: nn.Module, batch: Batch, signature: Any) -> Program | None:
        """None where one tape cannot serve several batches."""
        if signature not in self._stand_ins:
            # Recording is a whole pass, so it is done on two samples wherever that gives the same tape.
            small = self._samples.example().to(next(model.parameters()).device)
            tape, other = record(model, batch), record(model, small)
            is_same = tape.outline == other.outline and not tape.dynamic and not tape.failure
            is_same = is_same and all(_is_same(tape, other, index) for index in range(len(tape.ops)))
            self._stand_ins[signature] = (small, None) if is_same else (batch, signature)
        batch, key = self._stand_ins[signature]
        programs = self._programs.setdefault(model, {})
        if key not in programs:
            tape = record(model, batch)
            programs[key] = None if tape.dynamic or tape.failure else _channels_last(Program(tape))
        return programs[key]


def _channels_last(program: Program) -> Program:
    """Otherwise a convolution lays its weights out again for each batch."""
    for number, tensor in program.constants.items():
        if program.tape.values[number].name and tensor.ndim == 4:
            program.constants[number] = tensor.contiguous(memory_format=torch.channels_last)
    return program


def _shared_operators(first: Program, second: Program) -> int:
    """How many leading operators do the same in both. The last never counts, so that a run can pause."""
    if first.tape.outline != second.tape.outline:
        return 0
    indices = range(len(first.tape.ops) - 1)
    return len(list(takewhile(lambda index: _is_same(first.tape, second.tape, index), indices)))


def _is_same(first: Tape, second: Tape, index: int) -> bool:
    one, other = first.ops[index], second.ops[index]
    constants = ((first.values[v].constant, second.values[v].constant) for v in one.inputs)
    return (one.arguments, one.outputs) == (other.arguments, other.outputs) and all(
        a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in constants
    )
