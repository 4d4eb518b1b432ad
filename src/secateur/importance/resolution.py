"""How far the output moves with a smaller input: E[(v · change)²], in the units of the damage curves."""

from typing import Any

import torch

from secateur import distributed
from secateur.calibration import Calibration
from secateur.data import Batch, Samples
from secateur.graph import Program, Run
from secateur.graph.record import record
from secateur.tasks import Task
from secateur.transforms import Resize


class ResolutionDamage:
    """Each size is measured when it is first asked for."""

    def __init__(self, calibration: Calibration, task: Task, samples: Samples) -> None:
        self._calibration, self._task, self._samples = calibration, task, samples
        self._wanted: list[tuple[Batch, Any]] = []
        self.measured = {Resize(): 0.0}

    def __call__(self, resize: Resize) -> float:
        if resize not in self.measured:
            self.measured[resize] = self._measure(resize)
        return self.measured[resize]

    @torch.no_grad()
    def _measure(self, resize: Resize) -> float:
        calibration, programs = self._calibration, dict[str, Program]()

        def outputs(batch: Batch) -> Any:
            if batch.signature not in programs:
                programs[batch.signature] = Program(record(calibration.model, batch))
            return Run(programs[batch.signature], batch).output()

        self._wanted = self._wanted or [
            (x.batch, outputs(x.batch)) for x in calibration.passes(self._samples)
        ]
        total = torch.zeros((), device=calibration.device)
        noise = torch.Generator(calibration.device).manual_seed(0)
        for batch, whole in self._wanted:
            total += self._task.shrinking(outputs(small := resize(batch)), whole, small, batch, noise)
        return (
            float(distributed.total(total).nan_to_num(torch.inf))
            / len(self._samples)
            / len(calibration.views)
        )
