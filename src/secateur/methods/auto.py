"""`auto`: least-squares selection, widths from measured damage, and closed-form repair."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from secateur.engine.allocation import Target, by_damage
from secateur.engine.calibration import Calibration
from secateur.engine.damage import damage_curves
from secateur.engine.repair import cut_and_repair
from secateur.engine.statistics import gather
from secateur.engine.surgeon import removal_orders
from secateur.errors import SecateurError
from secateur.methods.base import CALIBRATION_SAMPLES, Job, Method, Pruned, Pruner
from secateur.train import Checkpoints

_CURVE_POINTS = 33


@dataclass(frozen=True)
class Auto(Method):
    name: ClassVar[str] = "auto"

    samples: int = CALIBRATION_SAMPLES
    """The most calibration samples to use."""

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise SecateurError(f"auto: samples must be at least 1, not {self.samples}")

    def study(self, job: Job) -> Pruner:
        graph, samples = job.graph, job.data[: self.samples]
        calibration = Calibration(job.model, graph, samples)
        held_out = min(256, -(-len(samples) // 3))
        inflows = gather(calibration, samples[: max(1, min(512, len(samples) - held_out))], gradients=True)
        orders = removal_orders(graph, inflows)
        damage = damage_curves(calibration, samples[-held_out:], inflows, orders)

        def prune(target: Target, checkpoints: Checkpoints) -> Pruned:
            widths = by_damage(target, damage)
            plan = {
                g: np.sort(order[-width:])
                for g, order, width in zip(graph.groups, orders, widths, strict=True)
            }
            model = cut_and_repair(calibration, plan, inflows)
            notes = {"calibration_samples": len(samples), "damage": _curves(job, damage)}
            return Pruned(model, plan, notes | job.train_finally(model, checkpoints, distil=True))

        return prune


def _curves(job: Job, damage: list[np.ndarray]) -> dict[str, Any]:
    curves = {}
    for group, curve in zip(job.graph.groups, damage, strict=True):
        removed = np.unique(np.linspace(0, group.size, _CURVE_POINTS).round().astype(int))
        curves[group.name] = {
            "removed": removed.tolist(),
            "damage": [float(f"{x:.3g}") for x in curve[removed]],
        }
    return curves
