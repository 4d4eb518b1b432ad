"""The budget `max_drop`: the fewest MACs that lose at most so many points."""

import logging
import math
from dataclasses import replace
from typing import Any

from torch import nn

from secateur import distributed
from secateur.budget import Budget
from secateur.data import Samples
from secateur.engine import cost
from secateur.engine.allocation import Target
from secateur.errors import SecateurError
from secateur.goals.outcome import Outcome
from secateur.goals.size import size_target
from secateur.goals.stopwatch import Stopwatch
from secateur.graph.surgery import copy_of
from secateur.methods import Job, Method, Pruned
from secateur.progress import track
from secateur.train import Predictions, evaluate, paired_error

log = logging.getLogger(__name__)

_BISECTIONS = 7  # to under 1% of the original MACs
_ROUNDING = 1e-9
# The search stops where luck favoured it, so a size must pass by this many standard errors: 95%, one-sided.
_MARGIN = 1.645


def samples_to_resolve(budget: Budget, method: Method) -> int:
    """The rule of three: with fewer, a model that loses that much may well lose nothing on them."""
    if not budget.amount:
        raise SecateurError(
            "no validation data can show that nothing at all is lost; max_drop must be above 0"
        )
    return math.ceil(300 / budget.amount) * _parts(method)


def _parts(method: Method) -> int:
    return 2 if method.needs_validation else 1


def meet_drop(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Outcome:
    """Bisect the MACs. Each trial is a finished model, final training included."""
    job, judge = _with_judge(job, method, budget)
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
            accepted = verdict["drop_bound"] <= budget.amount + _ROUNDING
            trials.append({"macs_limit": limits[turn], **verdict, "accepted": accepted})
            progress.save(trials)
        if trials[turn]["accepted"]:
            high, best, best_turn = limits[turn], pruned, turn
        else:
            low = limits[turn]

    if best_turn is None:
        log.warning(
            "every cut that was tried may lose more than %g points, so nothing is pruned", budget.amount
        )
        best, verdict = Pruned(copy_of(job.model), {}), {"drop": 0.0, "drop_error": 0.0, "drop_bound": 0.0}
    else:
        best, verdict = best or attempt(best_turn), trials[best_turn]
    notes = (
        {key: verdict[key] for key in ("drop", "drop_error", "drop_bound")} | judge.notes | {"trials": trials}
    )
    return Outcome(best, stopwatch(best.model), notes)


class _Judge:
    """Measures the points that a model has lost, and the most that it may have lost on other samples."""

    def __init__(self, job: Job, method: Method, budget: Budget) -> None:
        self._job, self._method, self._budget = job, method, budget
        self._before = None if job.val is None else self._original(job.val)
        self._baseline = self._before.accuracy if self._before else distributed.agreed(job.score(job.model))
        if self._before is None and 0 < self._baseline < 1 and self._baseline <= budget.amount:
            raise SecateurError(
                f"`evaluate` gives {self._baseline:.3g}, so max_drop={budget.amount:g} would let it fall "
                "to 0; give max_drop in the score's own units, or return a percentage"
            )

    @property
    def notes(self) -> dict[str, Any]:
        return {"baseline": self._baseline, "validation_samples": self._before and len(self._before)}

    def __call__(self, model: nn.Module) -> dict[str, Any]:
        job = self._job
        if self._before is None or job.val is None:
            drop = self._baseline - distributed.agreed(job.score(model))
            return {"drop": drop, "drop_error": None, "drop_bound": drop}
        if len(val := job.splits.unfitted(job.val)) < len(job.val):  # training has met copies of some
            self._job, self._before = replace(job, val=val), self._original(val)
            self._baseline = self._before.accuracy
        after = evaluate(model, val)
        drop, error = self._baseline - after.accuracy, paired_error(self._before, after)
        return {"drop": drop, "drop_error": error, "drop_bound": drop + _MARGIN * error}

    def _original(self, val: Samples) -> Predictions:
        found = evaluate(self._job.model, val)
        least, have = samples_to_resolve(self._budget, self._method), len(found) * _parts(self._method)
        if have < least:
            raise SecateurError(
                f"{self._budget} needs {least:,} labelled validation samples, all different and none "
                f"fitted on, and there are {have:,}; give that many as `val`, "
                f"or {2 * least:,} as `data`, or allow a larger drop"
            )
        return found


def _with_judge(job: Job, method: Method, budget: Budget) -> tuple[Job, _Judge]:
    """A method that steers by validation data gets one half, and is judged on the other."""
    if job.val is None or not method.needs_validation:
        return job, _Judge(job, method, budget)
    val = job.val.shuffled(job.seed)
    return replace(job, val=val[1::2]), _Judge(replace(job, val=val[::2]), method, budget)
