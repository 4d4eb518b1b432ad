"""What each change brings alone: the precision, a smaller input, and the cut."""

import logging
from bisect import bisect_left
from dataclasses import dataclass

from torch import nn

from secateur.backends import Executable, Latency
from secateur.deploy.builder import Builder
from secateur.errors import SecateurError
from secateur.graph import copy_of
from secateur.methods import Job
from secateur.transforms import Resize
from secateur.transforms.resolution import find_sizes

log = logging.getLogger(__name__)

_AS_FAST = 0.97
_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class Rung:
    name: str
    executable: Executable
    scored: nn.Module
    latency: Latency


def rungs(
    job: Job, builder: Builder, pruned: nn.Module, resize: Resize, result: Rung, by_speed: bool
) -> list[Rung]:
    """Those below the `result`. The smaller input is the largest that is as fast, or else the smallest."""

    def rung(name: str, executable: Executable, model: nn.Module, resize: Resize) -> Rung:
        latency = builder.time(executable, _SECONDS).after
        return Rung(name, executable, builder.scored(executable, model, resize), latency)

    def is_as_fast(resize: Resize) -> bool:
        timing = builder.time(builder.draft(job.model, resize(job.example)))
        return timing.after.speedup >= _AS_FAST * result.latency.speedup

    found = []
    if builder.uncut.precision != "float32":
        found.append(rung("precision", builder.uncut, job.model, Resize()))
    try:
        if (by_speed or resize.size) and (sizes := _sizes(job)):
            smaller = sizes[bisect_left(sizes[:-1], True, key=is_as_fast)]
            smaller.install(model := copy_of(job.model))
            found.append(rung("input", builder.finished(model, smaller), model, smaller))
        if result.executable.precision != "float32":
            found.append(rung("cut", builder.unrounded(pruned, resize), pruned, resize))
    except SecateurError as error:  # the result is finished, and must not be lost for a comparison
        log.warning("a step of the report's ladder is left out: %s", error)
    return found


def _sizes(job: Job) -> list[Resize]:
    return list(
        job.freedom.sizes or find_sizes(job.model, job.graph, job.splits.train, job.task.follows_size)
    )
