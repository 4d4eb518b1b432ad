"""Record the ways that a model can take, beyond the one that an example shows."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError, first_line
from secateur.graph.record import record
from secateur.graph.tape import Tape

log = logging.getLogger(__name__)

MAX_BRANCHES = 16


def main_pass(model: nn.Module, example: Batch) -> Tape:
    """The example's own pass, or the reason why the model cannot take it."""
    main = record(model, example, reads=True)
    if main.failure:
        place, error = main.failure
        raise SecateurError(f"the model does not run on this data: {place}: {first_line(error)}") from error
    if not main.outputs and type(model).forward is nn.Module.forward:
        raise SecateurError(
            f"{type(model).__name__} has no `forward` and returns no tensor; "
            "if it wraps a network, pass that, as in `wrapper.model`"
        )
    return main


def explore(model: nn.Module, example: Batch) -> tuple[list[Tape], list[Tape]]:
    """The eval-mode tapes that between them show each layer, and further ones that a cut must not break."""
    main = main_pass(model, example)
    unseen = {name for name, _ in model.named_parameters()} - _weights(main)
    served, others = [main], list[Tape]()
    for tape in _branches(model, example, main, unseen):
        (served if unseen & _weights(tape) else others).append(tape)
        unseen -= _weights(tape)
    training = record(model, example, training=True, reads=True)
    # Without targets a pass may fail at its loss, and still have run a head on the way.
    if unseen & _weights(training) or not training.failure:
        others.append(training)
    if unseen := unseen - _weights(training):
        log.warning(
            "no pass reaches %s, so it keeps its size; if you use it, `ignore` the layers that feed it",
            min(unseen),
        )
    return served, others


def _weights(tape: Tape) -> set[str]:
    return {value.name for value in tape.values if value.name}


def _branches(model: nn.Module, example: Batch, main: Tape, unseen: set[str]) -> Iterator[Tape]:
    """Change one decision at a time, the earliest first. The caller keeps `unseen` up to date."""
    found, tried = [(main, 0)], 0
    for tape, start in found:
        for index, op in enumerate(tape.ops[start:], start):
            for decision in _alternatives(op.decision, bool(unseen)):
                if (tried := tried + 1) > MAX_BRANCHES:
                    return
                other = record(model, example, script=tape, forced_branch=(index, decision), reads=True)
                if not other.failure and all(other.outline != known.outline for known, _ in found):
                    found.append((other, index + 1))
                    yield other


def _alternatives(decision: Any, searching: bool) -> list[Any]:
    """Python may compare a number or index with it, unseen. So try others, if some layer is still missing."""
    if isinstance(decision, bool):
        return [not decision]
    if isinstance(decision, int) and searching:
        return [number for number in range(8) if number != decision]
    return [-100.0, 100.0] if isinstance(decision, float) and searching else []
