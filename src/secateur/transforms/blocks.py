"""Residual blocks that can go whole, leaving their shortcut."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import numpy as np
from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph import Graph, Op, Tape
from secateur.graph.record import record
from secateur.graph.slicing import slice_tensors
from secateur.graph.tape import Call, Ref, aten
from secateur.transforms.base import Transform, require, those_that_work


@dataclass(frozen=True)
class RemoveBlocks(Transform):
    fields: ClassVar = {"blocks": list}

    names: Sequence[str] = ()
    """The submodules that become `nn.Identity`."""

    def apply(self, model: nn.Module) -> nn.Module:
        result = slice_tensors(model, {}, share_uncut=True)
        for name in self.names:
            if name not in dict(result.named_modules()) or not name:
                raise SecateurError(f"the plan removes {name}, which {type(model).__name__} does not have")
            result.set_submodule(name, nn.Identity())
        return result

    def to_json(self) -> dict[str, Any]:
        return {"blocks": list(self.names)}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        require(all(isinstance(name, str) for name in record["blocks"]), "blocks must be a list of names")
        return cls(record["blocks"])

    def calls(self, tape: Tape) -> list[Call]:
        return [call for call in tape.calls if call.module in self.names]

    def bypassed(self, tape: Tape) -> Tape:
        """A tape whose operators keep their numbers, but in which each block hands its input on."""
        ops = list(tape.ops)
        for call in self.calls(tape):
            assert call.output is not None
            for index in call.ops:
                ops[index] = Op(aten.alias.default, {"self": Ref(call.inputs[0])}, [call.output], call.module)
        return replace(tape, ops=ops)


@dataclass(frozen=True, eq=False)
class Block:
    call: Call
    last_group: int
    """The last group inside it. Losing all of that group does the same harm as losing the block."""

    @property
    def name(self) -> str:
        return self.call.module


def find_blocks(model: nn.Module, graph: Graph, example: Batch) -> list[Block]:
    """The submodules that add something to their input, and that `nn.Identity` can replace."""
    path, blocks = graph.path, list[Block]()
    if len(graph.paths) > 1 or path.tape.dynamic:
        return []
    uses = Counter(call.module for call in path.tape.calls)
    for call in path.tape.calls:  # a module's call ends after those of its submodules
        holds_another = any(block.call.ops.start in call.ops for block in blocks)
        if uses[call.module] > 1 or holds_another or not _is_residual(path.tape, call):
            continue
        # A squeeze-and-excite gate may come last, but the block's signal does not pass through its layers.
        size = prod(path.tape.values[call.inputs[0]].shape)
        own = (x for x in reversed(path.layers) if x.op in call.ops)
        if not (last := next((x for x in own if _output_size(path.tape, x.op) == size), None)):
            continue
        inner = np.setdiff1d(graph.owners[last.inputs], [-1, *graph.owners[last.outputs]])
        if len(inner) == 1:
            blocks.append(Block(call, int(inner[0])))
    return those_that_work(blocks, partial(_runs_without, model, path.tape, example))


def _output_size(tape: Tape, op: int) -> int:
    return prod(tape.values[tape.ops[op].outputs[0]].shape)


def _is_residual(tape: Tape, call: Call) -> bool:
    if len(call.inputs) != 1 or call.output is None or tape.maker.get(call.output) not in call.ops:
        return False
    last = tape.ops[tape.maker[call.output]]
    if last.name == "relu" and last.inputs[0] in tape.maker:
        last = tape.ops[tape.maker[last.inputs[0]]]
    inner = {value for index in call.ops for value in tape.ops[index].outputs} - {call.output}
    leaks = any(user not in call.ops for value in inner for user in tape.users.get(value, []))
    same_shape = tape.values[call.inputs[0]].shape == tape.values[call.output].shape
    return last.name == "add" and call.inputs[0] in last.inputs and same_shape and not leaks


def _runs_without(model: nn.Module, tape: Tape, example: Batch, blocks: list[Block]) -> bool:
    """A parent's `forward` may look inside its blocks, or treat them by their type."""
    shorter = RemoveBlocks([block.name for block in blocks]).apply(model)
    gone = {index for block in blocks for index in block.call.ops}
    found = record(shorter, example)
    return not found.failure and found.outline == [x for i, x in enumerate(tape.outline) if i not in gone]
