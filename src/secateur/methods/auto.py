"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from secateur.engine.allocation import Front, Target
from secateur.engine.blocks import Block
from secateur.engine.calibration import Calibration
from secateur.engine.damage import damage_curves, lasting_shares
from secateur.engine.repair import cut_and_repair
from secateur.engine.statistics import gather
from secateur.engine.surgeon import removal_orders
from secateur.errors import SecateurError
from secateur.methods.base import CALIBRATION_SAMPLES, Job, Method, Pruned, Pruner
from secateur.train import Checkpoints

_FOR_STATISTICS = 384
_FOR_DAMAGE = 192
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
        return _Study(job, self.samples)


class _Study:
    def __init__(self, job: Job, most_samples: int) -> None:
        self.job, samples = job, job.fitted[:most_samples]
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
        notes |= self.job.train_finally(model, checkpoints, self.job.teacher(plan))
        return Pruned(model, plan, notes, [block.name for block in blocks])


def _curves(job: Job, damage: list[np.ndarray]) -> dict[str, Any]:
    curves = {}
    for group, curve in zip(job.graph.groups, damage, strict=True):
        removed = np.unique(np.linspace(0, group.size, _CURVE_POINTS).round().astype(int))
        curves[group.name] = {
            "removed": removed.tolist(),
            "damage": [float(f"{x:.3g}") for x in curve[removed]],
        }
    return curves
