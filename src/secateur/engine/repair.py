"""Cut a model, and refit what is left in closed form.

The original and the cut model run side by side, and pause at each layer. The layer takes the cut model's
input and is refitted to the original's output, so it also corrects the errors of the layers before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur import distributed
from secateur.data import Samples
from secateur.engine.calibration import Calibration, batch_signature, for_replay
from secateur.engine.folding import fold
from secateur.engine.patches import Patches
from secateur.engine.regression import Rows, regress
from secateur.engine.sites import Site, find_sites
from secateur.engine.statistics import Inflows, gather
from secateur.engine.weights import as_blocks, norm_after, offsets
from secateur.graph import Plan, apply_cut
from secateur.graph.record import record
from secateur.graph.replay import Program, Run
from secateur.graph.surgery import copy_of, named_tensors, with_weights_of
from secateur.graph.tape import Op
from secateur.progress import track

PAUSED_BYTES = 1500 << 20
"""The activations of paused batches. Early layers get by with few images, because their maps are large."""
TABLE_BYTES = 1 << 30
ROWS_PER_UNKNOWN = 64
LEAST_ROWS = 16384


def cut_and_repair(calibration: Calibration, plan: Plan, inflows: Inflows | None = None) -> nn.Module:
    """The model that `plan` leaves."""
    graph = calibration.graph
    stays = graph.survivors(plan)
    folded = copy_of(calibration.model)
    fold(folded, graph, inflows or gather(calibration, calibration.samples[:256], gradients=False), stays)
    student = for_replay(apply_cut(folded, graph.cut(plan), share_uncut=True))
    # Refitting to one branch's samples would harm the other branches.
    if len(graph.routes) == 1 and not stays.all():
        with torch.no_grad():
            _Refit(calibration, student, plan).run()
    return with_weights_of(student, apply_cut(calibration.original, graph.cut(plan)))


@dataclass
class _Pair:
    teacher: Run
    student: Run
    samples: int


class _Refit:
    def __init__(self, calibration: Calibration, student: nn.Module, plan: Plan) -> None:
        self.calibration, self.student = calibration, student
        graph = calibration.graph
        self.tape, self.stays = graph.route.tape, graph.survivors(plan)
        self.tensors, self.offsets = named_tensors(student), offsets(graph)
        sites, self.order = find_sites(graph.route)
        first = min(
            (x.op for x in graph.route.readers if not self.stays[x.units].all()), default=len(self.order)
        )
        self.sites = [site for site in sites if site.ops[-1] >= first]

    def run(self) -> None:
        held = Program(self.tape, self.order).bytes_before()
        needs = [2 * held[site.layer.op] / self.calibration.graph.batch_size for site in self.sites]
        waiting, pairs = self._pairs(), list[_Pair]()
        for place, site in enumerate(track(self.sites, "Refitting layers")):
            room = PAUSED_BYTES / max(needs[place:]) / distributed.world_size()
            for pair in pairs:
                self._advance(pair, site)
            while sum(pair.samples for pair in pairs) < room and (joining := next(waiting, None)):
                pairs.append(self._advance(joining, site))
            self._refit(site, pairs)

    def _pairs(self) -> Iterator[_Pair]:
        programs: dict[Any, tuple[Program, Program]] = {}
        for one in self.calibration.passes(self.calibration.samples):
            key, tape = batch_signature(one.batch), one.program.tape
            if tape.dynamic or key not in programs:
                cut = record(self.student, one.batch, script=tape)
                if cut.failure or cut.outline != tape.outline:
                    continue
                programs[key] = Program(tape, self.order), Program(cut, self.order)
            yield _Pair(*(Run(program, one.batch) for program in programs[key]), one.batch.size)

    def _advance(self, pair: _Pair, site: Site) -> _Pair:
        pair.teacher.until(site.layer.op)
        pair.student.until(site.layer.op)
        return pair

    def _refit(self, site: Site, pairs: list[_Pair]) -> None:
        layer, weight = site.layer, self.tensors[site.layer.weight]
        kept = torch.from_numpy(np.flatnonzero(self.stays[layer.outputs])).to(weight.device)
        groups = int(self.stays[layer.inputs].sum()) // weight.shape[1]
        blocks = as_blocks(weight, replace(layer, groups=groups))
        x, goal, base, slope, fitted = self._rows(site, pairs, kept, groups)
        if min(sum(distributed.gathered(count)) for count in (fitted, len(x) - fitted)) < 1:
            return

        def by_group(table: torch.Tensor) -> torch.Tensor:
            return table.unflatten(-1, (groups, -1)).movedim(-2, 0).flatten(2).contiguous()

        rows = Rows(by_group(x), by_group(goal), by_group(base), by_group(slope[None]), fitted)
        op = None if site.activation is None else self.tape.ops[site.activation]
        activation = op and (lambda z: op.func(**op.arguments | {"self": z}))
        target = blocks.movedim(2, -1)
        weights, shift = regress(rows, target.flatten(2).mT, activation, layer.weight in self.offsets)
        target.copy_(weights.mT.reshape(target.shape))
        if layer.weight in self.offsets:
            self.offsets[layer.weight].add(self.student, shift.flatten())

    def _rows(
        self, site: Site, pairs: list[_Pair], kept: torch.Tensor, groups: int
    ) -> tuple[torch.Tensor, ...]:
        """The student's patches, the teacher's result, and the student's as `base + slope * product`."""
        weight = self.tensors[site.layer.weight]
        kernel, unknowns = tuple(weight.shape[2:]), prod(weight.shape[1:])
        row_bytes = 4 * (unknowns * groups + 6 * len(weight))
        wanted = min(max(LEAST_ROWS // groups**0.5, ROWS_PER_UNKNOWN * unknowns), TABLE_BYTES / row_bytes)
        ops = [pair.student.program.tape.ops[site.layer.op] for pair in pairs]
        shapes = [
            pair.student.program.tape.values[op.outputs[0]].shape for pair, op in zip(pairs, ops, strict=True)
        ]
        share = wanted / distributed.world_size() / max(1, sum(map(prod, shapes)) / len(weight))
        samplers: dict[Any, Patches] = {}
        for pair, op in zip(pairs, ops, strict=True):
            if (given := pair.student[op.inputs[0]]).shape not in samplers:
                samplers[given.shape] = Patches(op, given, kernel, share)
        chosen = [samplers[pair.student[op.inputs[0]].shape] for pair, op in zip(pairs, ops, strict=True)]
        counts = [len(patches.positions) for patches in chosen]
        x = weight.new_empty(sum(counts), prod(kernel), weight.shape[1] * groups)
        goals, bases, slope = [weight.new_empty(0, len(weight))], [weight.new_empty(0, len(weight))], None
        for pair, op, patches, rows in zip(pairs, ops, chosen, x.split(counts), strict=False):
            patches.inputs(pair.student[op.inputs[0]], rows)
            for _ in site.ops:
                (result,) = pair.teacher.step()
            goals.append(patches.outputs(result, site.dim)[:, kept])
            bases.append(patches.outputs(_tail(pair.student, site, op, patches, 0), site.dim))
            if slope is None and len(rows):
                slope = (patches.outputs(_tail(pair.student, site, op, patches, 1024), site.dim) - bases[-1])[
                    0
                ] / 1024
        return x, torch.cat(goals), torch.cat(bases), distributed.agreed(slope), sum(counts[: len(counts) * 7 // 8])


def _tail(run: Run, site: Site, op: Op, patches: Patches, product: float) -> torch.Tensor:
    """The site's result, if the layer's weights gave `product` everywhere."""
    weight = run[op["weight"]]
    level = weight.new_full((len(weight),), product) + (0 if op["bias"] is None else run[op["bias"]])
    value, result = (
        op.outputs[0],
        level.expand(*patches.output_shape, -1).contiguous().movedim(-1, site.layer.dim),
    )
    for index in site.tail:
        step = run.program.tape.ops[index]
        instead = {value: result}
        if step.func._schema.is_mutable and step.inputs[0] != value:
            instead[step.inputs[0]] = run[step.inputs[0]].clone()
        value, (result,) = step.outputs[0], run.evaluate(step, instead)
    return result
