"""Time cut models against the original."""

import logging
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from secateur import distributed
from secateur.backends.base import Runner
from secateur.backends.pytorch import PyTorch
from secateur.backends.runtime import Runtime
from secateur.backends.timing import Latency
from secateur.data import Batch
from secateur.errors import SecateurError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    runtime: Runtime
    before: Latency
    after: Latency


class Stopwatch:
    def __init__(self, model: nn.Module, example: Batch, runtime: Runtime | None) -> None:
        """With no `runtime`, PyTorch stands in for the default one where that cannot run the model."""
        self._is_default = runtime is None
        self._runtime = runtime or Runtime()
        self._model, self.example = model, example

    @property
    def runtime(self) -> Runtime:
        return self._original[0]

    @cached_property
    def _original(self) -> tuple[Runtime, Runner]:
        try:
            return self._runtime, self._runtime.runner(self._model, self.example)
        except SecateurError as error:
            if not self._is_default:
                raise
            log.info("timing in PyTorch, because %s", error)
            fallback = Runtime(PyTorch.name)
            return fallback, fallback.runner(self._model, self.example)

    def __call__(self, model: nn.Module, seconds: float = 0.5) -> Timing:
        """One process times while the others wait, and all get its figures."""
        return distributed.on_first(lambda: self._timed(model, seconds))

    def _timed(self, model: nn.Module, seconds: float) -> Timing:
        runtime, original = self._original
        return Timing(runtime, *runtime.benchmark([original, runtime.runner(model, self.example)], seconds))
