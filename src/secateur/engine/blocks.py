"""Residual blocks that can go whole, leaving their shortcut."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from torch import nn

from secateur.data import Batch
from secateur.graph import Cut, Graph, apply_cut
from secateur.graph.record import record
from secateur.graph.tape import Call, Op, Ref, Tape, aten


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
    route, blocks = graph.route, list[Block]()
    if len(graph.routes) > 1 or route.tape.dynamic:
        return []
    uses = Counter(call.module for call in route.tape.calls)
    for call in route.tape.calls:  # a module's call ends after those of its submodules
        holds_another = any(block.call.ops.start in call.ops for block in blocks)
        if uses[call.module] > 1 or holds_another or not _is_residual(route.tape, call):
            continue
        # A squeeze-and-excite gate may come last, but the block's signal does not pass through its layers.
        size = prod(route.tape.values[call.inputs[0]].shape)
        own = (x for x in reversed(route.layers) if x.op in call.ops)
        if not (last := next((x for x in own if _output_size(route.tape, x.op) == size), None)):
            continue
        inner = np.setdiff1d(graph.owners[last.inputs], [-1, *graph.owners[last.outputs]])
        if len(inner) == 1:
            blocks.append(Block(call, int(inner[0])))
    if not blocks or _runs_without(model, route.tape, example, blocks):
        return blocks
    return [block for block in blocks if _runs_without(model, route.tape, example, [block])]


def bypassed(tape: Tape, blocks: Sequence[Block]) -> Tape:
    """A tape whose operators keep their numbers, but in which each of these blocks hands its input on."""
    ops = list(tape.ops)
    for call in (block.call for block in blocks):
        assert call.output is not None
        for index in call.ops:
            ops[index] = Op(aten.alias.default, {"self": Ref(call.inputs[0])}, [call.output], call.module)
    return replace(tape, ops=ops)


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
    shorter = apply_cut(model, Cut(blocks=[block.name for block in blocks]), share_uncut=True)
    gone = {index for block in blocks for index in block.call.ops}
    found = record(shorter, example)
    return not found.failure and found.outline == [x for i, x in enumerate(tape.outline) if i not in gone]
