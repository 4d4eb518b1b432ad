"""Turn models into what ships, and time that against the original in float32."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import nn

from secateur import distributed
from secateur.backends import Executable, Flat, Latency, Runtime
from secateur.backends.exporting import exported, exported_like, notes_of
from secateur.backends.pytorch import PyTorch
from secateur.calibration import DEFAULTS, Calibration
from secateur.data import Batch
from secateur.deploy.module import Deployed
from secateur.errors import SecateurError, first_line
from secateur.graph import Placement, trace
from secateur.methods import Job
from secateur.models import Origin
from secateur.train.distillation import distance
from secateur.transforms import Resize

log = logging.getLogger(__name__)

_SLOWER = 0.98
"""A speed-up under this is a loss, if its interval agrees."""


class _Unbuildable(Exception):
    """Unlike a failing timer, this leaves a good float32 file."""


@dataclass(frozen=True)
class Timing:
    runtime: Runtime
    before: Latency
    after: Latency


class Builder:
    def __init__(self, job: Job, runtime: Runtime | None, origin: Origin | None = None) -> None:
        """With no `runtime`, PyTorch stands in for the default one where the model cannot be exported."""
        self._job, self._origin, self.runtime = job, origin, runtime or Runtime()
        try:
            self.original = self._float32(job.model, Resize())
        except SecateurError as error:
            if runtime is not None:
                raise
            log.info("timing in PyTorch, because %s", error)
            self.runtime = Runtime(PyTorch.name)
            self.original = self._float32(job.model, Resize())

    @cached_property
    def uncut(self) -> Executable:
        """The original at the precision asked for."""
        return self._lowered(self.original, self._job.model, Resize())

    def finished(self, model: nn.Module, resize: Resize) -> Executable:
        return self._lowered(self._float32(model, resize), model, resize)

    def unrounded(self, model: nn.Module, resize: Resize) -> Executable:
        """In float32, to be timed and not to be shipped."""
        return exported_like(Flat(model, resize(self._job.example)), self.original, "{}")

    def draft(self, model: nn.Module, example: Batch) -> Executable:
        """As fast as the finished one will be, whatever the weights are. Its outputs mean nothing."""
        executable = exported_like(Flat(model, example, self.uncut.flat.dtype), self.uncut, "{}")
        if self.uncut.precision != "int8":
            return executable
        from secateur.quantise import uncalibrated

        return replace(executable, file=uncalibrated(executable, self.runtime), precision="int8")

    def time(self, executable: Executable, seconds: float = 0.5, against: Executable | None = None) -> Timing:
        """One process times while the others wait, and all get its figures."""
        rivals = against or self.original, executable
        return Timing(self.runtime, *distributed.on_first(lambda: self.runtime.benchmark(rivals, seconds)))

    def scored(self, executable: Executable, model: nn.Module, resize: Resize) -> nn.Module:
        """What to score for it. A float32 file has been checked against `model`, which can stand in."""
        if executable.precision == "float32":
            return model
        resize.install(module := Deployed(executable, self.runtime, Placement.of(model).device))
        return module

    def notes(self, resize: Resize) -> str:
        return notes_of(self._origin and self._origin.resized(resize.size))

    def _float32(self, model: nn.Module, resize: Resize) -> Executable:
        return self._built(Flat(model, resize(self._job.example)), self.notes(resize))

    def _built(self, flat: Flat, notes: str) -> Executable:
        if not (backend := self.runtime.backend).runs_files:
            return Executable(flat, None, flat.precision)
        return exported(flat, backend, notes, "ONNX", self.runtime.opset)[0]

    def _lowered(self, float32: Executable, model: nn.Module, resize: Resize) -> Executable:
        """The first form at the precision asked for that is faithful, unless it is slower than float32."""
        if (precision := self.runtime.precision) == "float32":
            return float32
        fault = "does too much harm"
        try:
            for candidate in self._faithful(float32, model, resize):
                speed = self.time(candidate, against=float32).after
                if speed.speedup >= _SLOWER or speed.speedup_interval[1] >= 1:
                    return candidate
                fault = "is slower"
                if precision == "int8":  # with more of it in float, it has nothing left to gain
                    break
        except _Unbuildable as error:
            fault = f"cannot be built: {error}"
        return replace(float32, fault=f"{precision} {fault}")

    def _faithful(self, float32: Executable, model: nn.Module, resize: Resize) -> Iterator[Executable]:
        job, is_int8 = self._job, self.runtime.precision == "int8"
        samples = job.splits.calibration[-DEFAULTS.precision_samples :].mapped(resize)
        candidates = self._int8(float32, model, resize) if is_int8 else self._float16(float32, resize)

        @cache
        def allowance() -> float:
            """Beside a deep cut, a little more noise does less harm than the cut that would pay for float."""
            return DEFAULTS.precision_share * distance(job.task, model, job.model, samples) / len(samples)

        try:
            for candidate in candidates:
                scored = self.scored(candidate, model, resize)
                error = distance(job.task, scored, model, samples) / len(samples)
                log.debug("%s has an error of %.3g", candidate.precision, error)
                if (excess := error - DEFAULTS.precision_tolerance) <= 0 or excess <= allowance():
                    yield candidate
        except Exception as cause:  # the runtimes' errors share no other base
            raise _Unbuildable(first_line(cause)[:200]) from cause

    def _int8(self, float32: Executable, model: nn.Module, resize: Resize) -> Iterator[Executable]:
        from secateur.quantise import Quantiser, equalised

        job = self._job
        graph = job.graph if model is job.model else trace(model, resize(job.example))
        samples = job.splits.calibration[: DEFAULTS.range_samples].mapped(resize)
        model = equalised(Calibration(model, graph, samples[: DEFAULTS.equalising_samples]))
        source = exported_like(Flat(model, float32.flat.example), float32, self.notes(resize))
        for file in Quantiser(source, self.runtime, Calibration(model, graph, samples), job.task).files():
            yield replace(float32, file=file, precision="int8")

    def _float16(self, float32: Executable, resize: Resize) -> Iterator[Executable]:
        from secateur.quantise import with_float16_weights

        with suppress(SecateurError):
            yield self._built(
                Flat(float32.flat.model, float32.flat.example, torch.float16), self.notes(resize)
            )
        if float32.file is not None:
            yield replace(float32, file=with_float16_weights(float32.file), precision="float16")
