"""Cut a model, and refit what is left in closed form.

The original and the cut model run side by side, and pause at each layer. The layer takes the cut model's
input and is refitted to the original's output, so it also corrects the errors of the layers before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur import distributed
from secateur.engine import heap
from secateur.engine.blocks import Block, bypassed
from secateur.engine.calibration import Calibration, batch_signature, for_replay, sole_user
from secateur.engine.folding import fold, takeover
from secateur.engine.products import product
from secateur.engine.regression import Activation, regress
from secateur.engine.rows import ROWS_PER_UNKNOWN, Aim, Pair, rows_at
from secateur.engine.sites import Site, find_sites
from secateur.engine.statistics import Inflow, Inflows, gather
from secateur.engine.weights import as_blocks, offsets
from secateur.graph import Plan, apply_cut
from secateur.graph.record import record
from secateur.graph.replay import Program, Run
from secateur.graph.surgery import copy_of, named_tensors, with_weights_of
from secateur.progress import track

PAUSED_BYTES = 800 << 20
"""The activations of paused batches. Early layers get by with few images, because their maps are large."""
_HOLD_OUT_EVERY = 8


def cut_and_repair(
    calibration: Calibration, plan: Plan, inflows: Inflows | None = None, blocks: Sequence[Block] = ()
) -> nn.Module:
    """The model that `plan` leaves, less `blocks`."""
    graph = calibration.graph
    stays = graph.survivors(plan)
    student = copy_of(calibration.model)
    inflows = inflows or gather(calibration, calibration.samples[:256], gradients=False)
    fold(student, graph, inflows, stays)
    student = for_replay(apply_cut(student, graph.cut(plan), share_uncut=True))
    # Refitting to one branch's samples would harm the other branches.
    if len(graph.routes) == 1 and (blocks or not stays.all()):
        with torch.no_grad():
            _Refit(calibration, student, plan, inflows, blocks).run()
        heap.trim()
    cut = replace(graph.cut(plan), blocks=[block.name for block in blocks])
    return with_weights_of(student, apply_cut(calibration.original, cut))


class _Refit:
    def __init__(
        self,
        calibration: Calibration,
        student: nn.Module,
        plan: Plan,
        inflows: Inflows,
        blocks: Sequence[Block],
    ) -> None:
        self.calibration, self.student, self.blocks = calibration, student, blocks
        self.inflows, graph = inflows, calibration.graph
        self.tape, self.stays = graph.route.tape, graph.survivors(plan)
        self.tensors, self.offsets = named_tensors(student), offsets(graph)
        sites, self.order = find_sites(graph.route)
        gone = {op for block in blocks for op in block.call.ops}
        cut = {reader.op for reader in graph.route.readers if not self.stays[reader.units].all()}
        first = min(gone | cut, default=len(self.order))
        self.sites = [site for site in sites if site.ops[-1] >= first and gone.isdisjoint(site.ops)]

    def run(self) -> None:
        held = Program(self.tape, self.order).bytes_before()
        needs = [2 * held[site.layer.op] / self.calibration.graph.batch_size for site in self.sites]
        waiting, pairs = self._pairs(), list[Pair]()
        for place, site in enumerate(track(self.sites, "Refitting layers")):
            room = PAUSED_BYTES / max(needs[place:]) / distributed.world_size()
            for pair in pairs:
                self._advance(pair, site)
            while sum(pair.samples for pair in pairs[1:]) < room and (joining := next(waiting, None)):
                pairs.append(self._advance(joining, site))
            self._refit(site, pairs)

    def _pairs(self) -> Iterator[Pair]:
        programs: dict[Any, tuple[Program, Program]] = {}
        for one in self.calibration.passes(self.calibration.samples):
            key, tape = batch_signature(one.batch), one.program.tape
            if tape.dynamic or key not in programs:
                cut = record(self.student, one.batch, script=tape)
                if cut.failure or cut.outline != tape.outline:
                    continue
                programs[key] = Program(tape, self.order), Program(bypassed(cut, self.blocks), self.order)
            teacher, student = (Run(program, one.batch) for program in programs[key])
            yield Pair(teacher, student, one.batch.size, held_out=one.number % _HOLD_OUT_EVERY == 1)

    def _advance(self, pair: Pair, site: Site) -> Pair:
        pair.teacher.until(site.layer.op)
        pair.student.until(site.layer.op)
        return pair

    def _refit(self, site: Site, pairs: list[Pair]) -> None:
        layer, weight = site.layer, self.tensors[site.layer.weight]
        groups = int(self.stays[layer.inputs].sum()) // weight.shape[1]
        rows = rows_at(site, pairs, weight, self._aim(site), groups)
        if rows is None:
            return
        target = as_blocks(weight, replace(layer, groups=groups)).movedim(2, -1)
        has_offset = layer.weight in self.offsets
        weights, shift = regress(rows, target.flatten(2).mT, self._activation(site), has_offset)
        target.copy_(weights.mT.reshape(target.shape))
        if has_offset:
            self.offsets[layer.weight].add(self.student, shift.flatten())

    def _aim(self, site: Site) -> Aim:
        kept = torch.from_numpy(self.stays[site.layer.outputs]).to(self.calibration.device)
        activation, inflow = self._activation(site) or torch.clone, self._sole_reader(site)
        if inflow is None or inflow.layer is None or kept.all():
            return lambda result: activation(result[:, kept])
        extra = takeover(inflow, self.calibration.model.get_parameter(inflow.layer.weight), kept)

        def aim(result: torch.Tensor) -> torch.Tensor:
            channels = activation(result)
            own = channels[:, kept]
            return (own + product(channels - inflow.mean, extra)).maximum(own.clamp(max=0))

        return aim

    def _sole_reader(self, site: Site) -> Inflow | None:
        """Of the site's activations, if both are plain layers and there are rows enough to refit it well."""
        if site.activation is None or site.layer.groups > 1:
            return None
        user = sole_user(self.tape, self.tape.ops[site.activation].outputs[0])
        layer = next((other.layer for other in self.sites if other.layer.op == user), None)
        if layer is None or layer.groups > 1 or not np.array_equal(layer.inputs, site.layer.outputs):
            return None
        outputs = prod(self.tape.values[self.tape.ops[layer.op].outputs[0]].shape) / len(layer.outputs)
        rows = outputs * len(self.calibration.samples) / self.calibration.graph.batch_size
        if rows < ROWS_PER_UNKNOWN * prod(self.tensors[layer.weight].shape[1:]):
            return None
        inflow = self.inflows.get(layer.weight)
        return inflow if inflow and inflow.mends and inflow.taps == 1 else None

    def _activation(self, site: Site) -> Activation | None:
        if site.activation is None:
            return None
        op = self.tape.ops[site.activation]
        return lambda z: op.func(**op.arguments | {"self": z.clone() if op.func._schema.is_mutable else z})
