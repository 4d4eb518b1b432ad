"""Time cut models against the original."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from secateur import distributed
from secateur.deploy import Latency, Runtime, race, runner
from secateur.deploy.runtimes import Runner
from secateur.errors import SecateurError
from secateur.methods import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    runtime: Runtime
    before: Latency
    after: Latency


class Stopwatch:
    def __init__(self, job: Job, runtime: Runtime | None) -> None:
        self._is_default = runtime is None
        self._runtime = runtime or Runtime()
        self._model, self.example = job.model, job.data.example()

    @property
    def runtime(self) -> Runtime:
        return self._original[0]

    @cached_property
    def _original(self) -> tuple[Runtime, Runner]:
        try:
            return self._runtime, runner(self._model, self.example, self._runtime)
        except SecateurError as error:
            if not self._is_default:
                raise
            log.info("timing in PyTorch, because %s", error)
            fallback = replace(self._runtime, name="torch")
            return fallback, runner(self._model, self.example, fallback)

    def __call__(self, model: nn.Module, seconds: float = 0.5) -> Timing:
        """One process times while the others wait, and all get its figures."""
        return distributed.on_first(lambda: self._race(model, seconds))

    def _race(self, model: nn.Module, seconds: float) -> Timing:
        runtime, original = self._original
        return Timing(runtime, *race([original, runner(model, self.example, runtime)], seconds))
