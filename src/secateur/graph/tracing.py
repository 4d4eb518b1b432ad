"""Find a model's channel groups, and prove them by trial cuts."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np
from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph.channels import Graph, Group, Selection
from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.exploring import explore
from secateur.graph.grouping import group_channels
from secateur.graph.parts import Axes, ExecutionPath
from secateur.graph.record import record
from secateur.graph.rules import link, rule_for
from secateur.graph.rules.elementwise import broadcast
from secateur.graph.rules.indexing import split, take_range, taken_range
from secateur.graph.stored_widths import StoredWidths
from secateur.graph.tape import Op, Tape


def trace(model: nn.Module, example: Batch, ignore: Collection[str] = ()) -> Graph:
    """The channel groups of `model`. The layers in the modules named by `ignore` keep their outputs."""
    tracer = _Tracer(model, example, ignore)
    seeds = count()
    while not all(tracer.survives_trial(next(seeds)) for _ in range(tracer.trials_needed())):
        tracer.link()
    stored = tracer.stored.unread(tracer.graph.path) | tracer.graph.stored
    return replace(tracer.graph, ignored=ignore, stored=stored)


def verify(graph: Graph, selection: Selection, pruned: nn.Module, example: Batch) -> None:
    """Raise unless the cut model runs with exactly the sizes that the graph predicts."""
    for path in graph.paths:
        fault = _first_fault(path, graph.survivors(selection), record(pruned, example, script=path.tape))
        if fault:
            raise SecateurError(
                f"the cut model goes wrong in {fault.place}; add the layer before it to `ignore`"
            )


def path_of(model: nn.Module, example: Batch, script: Tape | None = None) -> ExecutionPath:
    """One pass with its layers and MACs. No trial cut has proved its axes."""
    tape = record(model, example, script=script)
    return link(DependencyBuilder([tape], Counter()), tape)


@dataclass(frozen=True)
class _Fault:
    index: int
    place: str
    reason: str = "hard-codes their number"


class _Tracer:
    def __init__(self, model: nn.Module, example: Batch, ignore: Collection[str]) -> None:
        self.model, self.example, self.ignore = model, example, ignore
        served, others = explore(model, example)
        self.tapes, self.served = [*served, *others], len(served)
        self.wrong_guesses: Counter[Hashable] = Counter()
        self.culprits: list[tuple[tuple[str, int], np.ndarray, str]] = []
        self.stored = StoredWidths(model, self.tapes)
        self.link()

    def link(self) -> None:
        self.builder = builder = DependencyBuilder(self.tapes, self.wrong_guesses)
        paths = [link(builder, tape) for tape in self.tapes]
        if builder.refuted:
            self.wrong_guesses.update(builder.refuted)
            return self.link()
        self._freeze_by_name(paths)
        stored = self.stored.link(builder, paths)
        graph, self.numbers = group_channels(builder, paths, self.served, self.example.size)
        self.graph = replace(graph, stored={name: self.numbers[axis] for name, axis in stored.items()})
        self.paths = [*self.graph.paths, *(r.relabelled(self.numbers.take) for r in paths[self.served :])]
        return None

    def _freeze_by_name(self, paths: list[ExecutionPath]) -> None:
        for (name, dim), indices, why in self.culprits:
            axis = self.builder.tensors[name][dim]
            assert axis is not None
            self.builder.freeze([axis.ravel()[indices]], why)
        for path in paths:
            for call in path.tape.calls:
                if call.module in self.ignore:
                    outputs: Axes = [layer.outputs for layer in path.layers if layer.op in call.ops]
                    if not outputs and call.output is not None:
                        outputs = path.axes[call.output]
                    self.builder.freeze(outputs, f"{call.module} is ignored")
            named = [x for x in path.layers if any(f"{x.weight}.".startswith(f"{n}.") for n in self.ignore)]
            self.builder.freeze([layer.outputs for layer in named], "the layer is ignored")

    def trials_needed(self) -> int:
        """A wrong guess at a slice's bounds can survive by chance, if the parts get like widths."""
        parted = (
            path.axes[op.inputs[0]][op["dim"]]
            for path in self.paths
            for op in path.tape.ops
            if op in self.builder.open_guesses and rule_for(op) in (split, take_range)
        )
        return 8 if any(axis is not None and len(set(self.graph.owners[axis])) > 1 for axis in parted) else 2

    def survives_trial(self, seed: int) -> bool:
        """Cut every group. If that goes wrong, learn one thing from it."""
        selection = _trial_selection(self.graph.groups, seed)
        for index in range(len(self.paths)):
            if fault := self._try(index, selection):
                ops = self.tapes[index].ops
                if fault.index < len(ops) and self._is_stored(index, fault, seed):
                    return False
                if fault.index < len(ops) and ops[fault.index] in self.builder.open_guesses:
                    self.wrong_guesses[self.builder.open_guesses[ops[fault.index]]] += 1
                else:
                    self._freeze(self._culprit(index, selection, fault), f"{fault.place} {fault.reason}")
                return False
        return True

    def _is_stored(self, index: int, fault: _Fault, seed: int) -> bool:
        """Whether a trial gets further once some of the model's own numbers follow the cut."""
        if fault.reason != _Fault.reason:
            return False
        line, before = str(self.tapes[index].ops[fault.index]), dict(vars(self))
        known = self.stored.bindings[line]
        for hypothesis in list(self.stored.hypotheses(self.paths[index], fault.index)):
            self.stored.bindings[line] = hypothesis
            self.link()
            found = self._try(index, _trial_selection(self.graph.groups, seed))
            if found is None or found.index > fault.index:
                return True
        self.stored.bindings[line] = known
        vars(self).update(before)
        return False

    def _try(self, index: int, selection: Selection) -> _Fault | None:
        cut = self.graph.sliced(self.model, selection, share_uncut=True)
        tape = record(cut, self.example, training=self.tapes[index].training, script=self.tapes[index])
        return _first_fault(self.paths[index], self.graph.survivors(selection), tape)

    def _culprit(self, index: int, selection: Selection, fault: _Fault) -> Group:
        """The group whose cut brings the fault about. Those used last before it are tried first."""
        path = self.paths[index]
        recent = (
            group
            for op in reversed(path.tape.ops[: fault.index + 1])
            for value in (*op.inputs, *op.outputs)
            for axis in path.axes[value]
            if axis is not None
            for group in self.graph.groups_on(axis)
        )
        suspects = list(dict.fromkeys([*recent, *selection]))

        def fails(first: int) -> bool:
            found = self._try(index, {group: selection[group] for group in suspects[:first]})
            return found is not None and found.index <= fault.index

        if not suspects or fails(0):
            raise SecateurError(f"the model does not run the same way twice: see {fault.place}")
        bound = next(n for n in (1, 4, len(suspects)) if n >= len(suspects) or fails(n))
        return suspects[bisect_left(range(1, min(bound, len(suspects))), True, key=fails)]

    def _freeze(self, group: Group, why: str) -> None:
        """Provisional units change with each linking, so name the group by a tensor that has it."""
        for name, axes in self.graph.tensors.items():
            for dim, axis in enumerate(axes):
                if axis is not None and len(indices := np.flatnonzero(group.positions(axis) >= 0)):
                    self.culprits.append(((name, dim), indices, why))


def _trial_selection(groups: list[Group], seed: int) -> Selection:
    """Random widths, so that two sizes are not equal by chance."""
    chance = np.random.default_rng(seed)
    return {g: g.best(chance.random(g.size), int(chance.choice(g.widths()[1:]))) for g in groups}


def _first_fault(path: ExecutionPath, stays: np.ndarray, tape: Tape) -> _Fault | None:
    """The first operator that did not run as the path predicts for the units that stay."""
    expected = path.tape
    as_predicted = partial(_as_predicted, path, stays, tape)
    for index, op in enumerate(expected.ops):
        if index == len(tape.ops) and tape.failure:
            return _Fault(index, tape.failure[0])
        if index == len(tape.ops) or not as_predicted(op, tape.ops[index]):
            return _Fault(index, str(op))
        if _scalars(expected, op) != _scalars(tape, tape.ops[index]):
            return _Fault(index, str(op), "computes with their number")
    if not expected.failure and (tape.failure or len(tape.ops) > len(expected.ops)):
        return _Fault(len(expected.ops), tape.failure[0] if tape.failure else str(tape.ops[-1]))
    return None


def _scalars(tape: Tape, op: Op) -> list[str]:
    """Plain operands. One that follows a width, as in `x / sqrt(x.shape[1])`, would rescale what stays."""
    kinds = (int, float) if rule_for(op) is broadcast else (float,)
    constants = (tape.values[value].constant for value in op.inputs if not tape.values[value].name)
    return [
        *(repr(given) for given in op.arguments.values() if type(given) in kinds),
        *(repr(tensor.item()) for tensor in constants if tensor is not None and tensor.numel() == 1),
    ]


def _as_predicted(path: ExecutionPath, stays: np.ndarray, tape: Tape, expected: Op, actual: Op) -> bool:
    if expected.func is not actual.func or len(expected.outputs) != len(actual.outputs):
        return False
    for before, after in zip(expected.outputs, actual.outputs, strict=True):
        sizes = zip(path.tape.values[before].shape, path.axes[before], strict=True)
        if tape.values[after].shape != tuple(n if axis is None else stays[axis].sum() for n, axis in sizes):
            return False
    if expected.name in ("slice", "narrow"):
        axis = path.axes[expected.inputs[0]][expected["dim"]]
        if axis is not None:
            start = taken_range(actual, stays[axis].sum()).start
            return bool(start == stays[axis[: taken_range(expected, len(axis)).start]].sum())
    return True
