"""Refit a cut model layer by layer: the asymmetric reconstruction of Zhang et al. (2016).

    minimise ‖original's activation − activation(W · cut model's input + shortcut)‖²

The two models run side by side, and pause at each layer. Since the layer takes the cut model's input, it also
corrects the errors of the layers before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from secateur import distributed
from secateur.calibration import (
    Calibration,
    InputStats,
    KroneckerFactors,
    Statistics,
    collect_statistics,
    heap,
)
from secateur.calibration.batches import for_replay
from secateur.calibration.products import product
from secateur.calibration.saliency import position_odds
from secateur.graph import Program, Run, as_blocks, copy_of, named_tensors, offsets, with_weights_of
from secateur.graph.record import record
from secateur.progress import track
from secateur.reconstruct.compensation import compensate, merge_channels
from secateur.reconstruct.factors import Split
from secateur.reconstruct.fusion import FusedLayer, find_fused_layers
from secateur.reconstruct.regression import Activation, regress
from secateur.reconstruct.sampling import Aim, PausedPair, rows_at
from secateur.tasks import Task
from secateur.transforms import Factorise, Plan, RemoveBlocks, SliceChannels


def refit(
    calibration: Calibration,
    plan: Plan,
    model: nn.Module,
    statistics: Statistics | None = None,
    factors: Sequence[KroneckerFactors] = (),
    focus: Task | None = None,
) -> None:
    """Set the weights of `model`, which is the original after `plan`. `factors` has each split layer's.

    A split layer is run as the product of its halves, so that the two models keep the same operators.
    With a `focus`, positions count as far as they matter to that task.
    """
    graph, samples, ranks = calibration.graph, calibration.samples, plan[Factorise].ranks
    stays, student = graph.survivors(plan.selection), copy_of(calibration.model)
    if stays.all() and not (plan[RemoveBlocks].names or ranks):
        return
    statistics = statistics or collect_statistics(
        calibration, samples[: calibration.config.compensation_samples]
    )
    compensate(student, graph, statistics, stays)
    student = for_replay(plan[SliceChannels].apply(student))
    splits = {
        x.layer.op: Split(x, ranks[x.layer.name], torch.from_numpy(stays[x.layer.outputs]))
        for x in factors
        if x.layer.name in ranks
    }
    if len(graph.paths) == 1:  # refitting to one branch's samples would harm the other branches
        with torch.no_grad():
            _Refit(calibration, student, plan, statistics, splits).run(focus)
        heap.trim()
    with_weights_of(student, model)
    for name, split in ((x.factors.layer.name, x) for x in splits.values()):
        split.fill(model.get_submodule(name), student.get_submodule(name))


class _Refit:
    def __init__(
        self,
        calibration: Calibration,
        student: nn.Module,
        plan: Plan,
        statistics: Statistics,
        splits: dict[int, Split],
    ) -> None:
        self.calibration, self.student, self.blocks = calibration, student, plan[RemoveBlocks]
        self.splits = splits
        self.statistics, self.config, graph = statistics, calibration.config, calibration.graph
        self.tape, self.stays = graph.path.tape, graph.survivors(plan.selection)
        self.tensors, self.offsets = named_tensors(student), offsets(graph)
        fused_layers, self.order = find_fused_layers(graph.path)
        gone = {op for call in self.blocks.calls(self.tape) for op in call.ops}
        cut = {consumer.op for consumer in graph.path.consumers if not self.stays[consumer.units].all()}
        first = min(gone | cut | splits.keys(), default=len(self.order))
        self.fused_layers = [
            fused for fused in fused_layers if fused.ops[-1] >= first and gone.isdisjoint(fused.ops)
        ]

    def run(self, focus: Task | None) -> None:
        held = Program(self.tape, self.order).bytes_before()
        needs = [2 * held[fused.layer.op] / self.calibration.graph.batch_size for fused in self.fused_layers]
        waiting, pairs = self._pairs(focus), list[PausedPair]()
        for place, fused in enumerate(track(self.fused_layers, "Refitting layers")):
            room = self.config.paused_bytes / max(needs[place:]) / distributed.world_size()
            for pair in pairs:
                self._advance(pair, fused)
            while sum(pair.samples for pair in pairs[1:]) < room and (joining := next(waiting, None)):
                pairs.append(self._advance(joining, fused))
            self._refit(fused, pairs)

    def _pairs(self, focus: Task | None) -> Iterator[PausedPair]:
        programs: dict[Any, tuple[Program, Program]] = {}
        for recorded in self.calibration.passes(self.calibration.samples):
            key, tape = recorded.batch.signature, recorded.program.tape
            if tape.dynamic or key not in programs:
                cut = record(self.student, recorded.batch, script=tape)
                if cut.failure or cut.outline != tape.outline:
                    continue
                programs[key] = Program(tape, self.order), Program(self.blocks.bypassed(cut), self.order)
            teacher, student = (Run(program, recorded.batch) for program in programs[key])
            held_out = recorded.number % self.config.hold_out_every == 1
            odds = position_odds(recorded, focus, (x.layer for x in self.fused_layers)) if focus else {}
            yield PausedPair(teacher, student, recorded.batch.size, held_out, odds)

    def _advance(self, pair: PausedPair, fused: FusedLayer) -> PausedPair:
        pair.teacher.until(fused.layer.op)
        pair.student.until(fused.layer.op)
        return pair

    def _refit(self, fused: FusedLayer, pairs: list[PausedPair]) -> None:
        layer, weight = fused.layer, self.tensors[fused.layer.weight]
        groups = int(self.stays[layer.inputs].sum()) // weight.shape[1]
        rows = rows_at(fused, pairs, weight, self._aim(fused), groups, self.config)
        if rows is None:
            return
        has_offset, activation = layer.weight in self.offsets, self._activation(fused)
        if split := self.splits.get(layer.op):
            shift = split.regress(rows, weight, activation, has_offset)
        else:
            target = as_blocks(weight, replace(layer, groups=groups)).movedim(2, -1)
            weights, shift = regress(rows, target.flatten(2).mT, activation, has_offset, self.config)
            target.copy_(weights.mT.reshape(target.shape))
        if has_offset:
            self.offsets[layer.weight].add(self.student, shift.flatten())

    def _aim(self, fused: FusedLayer) -> Aim:
        kept = torch.from_numpy(self.stays[fused.layer.outputs]).to(self.calibration.device)
        activation, stats = self._activation(fused) or torch.clone, self._sole_consumer(fused)
        if stats is None or stats.layer is None or kept.all():
            return lambda result: activation(result[:, kept])
        extra = merge_channels(stats, self.calibration.model.get_parameter(stats.layer.weight), kept)

        def aim(result: torch.Tensor) -> torch.Tensor:
            channels = activation(result)
            own = channels[:, kept]
            return (own + product(channels - stats.mean, extra)).maximum(own.clamp(max=0))

        return aim

    def _sole_consumer(self, fused: FusedLayer) -> InputStats | None:
        """Of the layer's activations, if both are plain layers and there are rows enough to refit it well."""
        if fused.activation is None or fused.layer.groups > 1:
            return None
        user = self.tape.sole_user(self.tape.ops[fused.activation].outputs[0])
        layer = next((other.layer for other in self.fused_layers if other.layer.op == user), None)
        if layer is None or layer.groups > 1 or not np.array_equal(layer.inputs, fused.layer.outputs):
            return None
        outputs = prod(self.tape.values[self.tape.ops[layer.op].outputs[0]].shape) / len(layer.outputs)
        rows = outputs * len(self.calibration.samples) / self.calibration.graph.batch_size
        if rows < self.config.rows_per_unknown * prod(self.tensors[layer.weight].shape[1:]):
            return None
        stats = self.statistics.get(layer.weight)
        return stats if stats and stats.can_compensate and stats.taps == 1 else None

    def _activation(self, fused: FusedLayer) -> Activation | None:
        if fused.activation is None:
            return None
        op = self.tape.ops[fused.activation]
        return lambda z: op.func(**op.arguments | {"self": z.clone() if op.func._schema.is_mutable else z})
