"""The budget `max_drop`: the fewest MACs that lose at most so many points."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn

from secateur import distributed
from secateur.budget import Budget
from secateur.engine import cost
from secateur.engine.allocation import Target
from secateur.errors import SecateurError
from secateur.goals.outcome import Outcome
from secateur.goals.size import size_target
from secateur.goals.stopwatch import Stopwatch
from secateur.graph.surgery import copy_of
from secateur.methods import Job, Method, Pruned
from secateur.progress import track
from secateur.train import evaluate, paired_error

log = logging.getLogger(__name__)

_BISECTIONS = 7  # to under 1% of the original MACs
_ROUNDING = 1e-9


def meet_drop(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Outcome:
    """Bisect the MACs. Each trial is a finished model, final training included."""
    job, judge = _with_judge(job, method)
    macs, progress = cost.macs(job.graph), job.checkpoints / "drop"
    low, high = Target(job.graph, macs, 0, round_to or 1).least, macs.whole
    trials: list[dict[str, Any]] = progress.load() or []
    prune, best, best_turn, limits = method.study(job), None, None, list[float]()

    def attempt(turn: int) -> Pruned:
        return prune(size_target(job, macs, limits[turn], round_to), job.checkpoints / f"trial-{turn}")

    for turn in track(range(_BISECTIONS if low < high else 0), "Searching sizes"):
        limits.append((low + high) / 2)
        pruned = None
        if turn == len(trials):
            pruned = attempt(turn)
            verdict = judge(pruned.model)
            accepted = verdict["drop"] <= budget.amount + _ROUNDING
            trials.append({"macs_limit": limits[turn], **verdict, "accepted": accepted})
            progress.save(trials)
        if trials[turn]["accepted"]:
            high, best, best_turn = limits[turn], pruned, turn
        else:
            low = limits[turn]

    if best_turn is None:
        log.warning("every cut that was tried loses more than %g points, so nothing is pruned", budget.amount)
        best, verdict = Pruned(copy_of(job.model), {}), judge(job.model)
    else:
        best, verdict = best or attempt(best_turn), trials[best_turn]
    notes = {key: verdict[key] for key in ("drop", "drop_error")} | judge.notes | {"trials": trials}
    return Outcome(best, stopwatch(best.model), notes)


class _Judge:
    """Measures the points that a model has lost, and their standard error where that can be known."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._before = None if job.metric is not None or job.val is None else evaluate(job.model, job.val)
        self._baseline = self._before.accuracy if self._before else distributed.agreed(job.score(job.model))
        self.notes = {"baseline": self._baseline, "validation_samples": self._before and len(self._before)}

    def __call__(self, model: nn.Module) -> dict[str, Any]:
        if self._before is None or self._job.val is None:
            return {"drop": self._baseline - distributed.agreed(self._job.score(model)), "drop_error": None}
        after = evaluate(model, self._job.val)
        return {"drop": self._baseline - after.accuracy, "drop_error": paired_error(self._before, after)}


def _with_judge(job: Job, method: Method) -> tuple[Job, _Judge]:
    """A method that steers by validation data gets one half, and is judged on the other."""
    if job.metric is not None or job.val is None or not method.needs_validation:
        return job, _Judge(job)
    if len(job.val) < 2:
        raise SecateurError(f"max_drop with {method.name} needs at least two validation samples")
    val = job.val.shuffled(job.seed)
    return replace(job, val=val[::2]), _Judge(replace(job, val=val[1::2]))
