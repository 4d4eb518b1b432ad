"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import nn

from secateur.data import Samples
from secateur.engine.allocation import Front, Target
from secateur.engine.blocks import Block
from secateur.engine.calibration import Calibration
from secateur.engine.damage import damage_curves, lasting_shares
from secateur.engine.repair import cut_and_repair
from secateur.engine.statistics import gather
from secateur.engine.surgeon import removal_orders
from secateur.errors import SecateurError
from secateur.graph.surgery import copy_of, with_weights_of
from secateur.methods.base import CALIBRATION_SAMPLES, Job, Method, Pruned, Pruner
from secateur.train import Checkpoints, Teacher
from secateur.train.distillation import distance
from secateur.train.settings import FEW_SAMPLES

log = logging.getLogger(__name__)

_FOR_STATISTICS = 384
_FOR_DAMAGE = 192
_FOR_JUDGING = 64
_CURVE_POINTS = 33


@dataclass(frozen=True)
class Auto(Method):
    name: ClassVar[str] = "auto"
    removes_blocks: ClassVar[bool] = True

    samples: int = CALIBRATION_SAMPLES
    """The most calibration samples to use."""

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise SecateurError(f"auto: samples must be at least 1, not {self.samples}")

    def study(self, job: Job) -> Pruner:
        # A short run on few samples can undo a good repair, so it must prove itself on some that neither saw.
        count = min(_FOR_JUDGING, len(job.data) // 8)
        if job.trains and count and len(job.data) < FEW_SAMPLES and job.loss is None:
            return _Study(replace(job, data=job.data[:-count]), self.samples, unseen=job.data[-count:])
        return _Study(job, self.samples)


class _Study:
    def __init__(self, job: Job, most_samples: int, unseen: Samples | None = None) -> None:
        self.job, self.unseen, samples = job, unseen, job.data[:most_samples]
        self.calibration = Calibration(job.model, job.graph, samples)
        held_out = min(_FOR_DAMAGE, -(-len(samples) // 3))
        fitted = samples[: max(1, min(_FOR_STATISTICS, len(samples) - held_out))]
        self.inflows = gather(self.calibration, fitted, gradients=True)
        self.orders = removal_orders(job.graph, self.inflows)
        curves = damage_curves(self.calibration, samples[-held_out:], self.inflows, self.orders)
        self.damage = [curve * share for curve, share in zip(curves, lasting_shares(job.graph), strict=True)]
        self._fronts: dict[object, Front] = {}

    def sketch(self, target: Target) -> tuple[np.ndarray, list[Block]]:
        choices = target.cost, target.round_to, target.graded, *target.blocks
        if choices not in self._fronts:
            self._fronts[choices] = Front(target, self.damage)
        return self._fronts[choices].under(target.limit)

    def __call__(self, target: Target, checkpoints: Checkpoints) -> Pruned:
        widths, blocks = self.sketch(target)
        kept = (np.sort(order[-width:]) for order, width in zip(self.orders, widths, strict=True))
        plan = dict(zip(self.job.graph.groups, kept, strict=True))
        model = cut_and_repair(self.calibration, plan, self.inflows, blocks)
        notes = {
            "calibration_samples": len(self.calibration.samples),
            "damage": _curves(self.job, self.damage),
        }
        notes |= self._distil(model, self.job.teacher(plan), checkpoints)
        return Pruned(model, plan, notes, [block.name for block in blocks])

    def _distil(self, model: nn.Module, teacher: Teacher, checkpoints: Checkpoints) -> dict[str, Any]:
        if self.unseen is None:
            return self.job.train_finally(model, checkpoints, teacher)
        repaired = copy_of(model)
        notes = self.job.train_finally(model, checkpoints, teacher)
        helped = distance(model, teacher.model, self.unseen) < distance(repaired, teacher.model, self.unseen)
        if not helped:
            log.warning("training took the model further from the original, so it is undone")
            with_weights_of(repaired, model)
        return notes | {"training_kept": helped}


def _curves(job: Job, damage: list[np.ndarray]) -> dict[str, Any]:
    curves = {}
    for group, curve in zip(job.graph.groups, damage, strict=True):
        removed = np.unique(np.linspace(0, group.size, _CURVE_POINTS).round().astype(int))
        curves[group.name] = {
            "removed": removed.tolist(),
            "damage": [float(f"{x:.3g}") for x in curve[removed]],
        }
    return curves
