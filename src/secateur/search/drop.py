"""The budget `max_drop`: the fewest MACs that lose at most so many points."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import nn

from secateur.budget import Budget
from secateur.data import Samples
from secateur.errors import SecateurError
from secateur.methods import Method
from secateur.methods.base import Notes
from secateur.progress import track
from secateur.search.base import Choice, Finished, Search
from secateur.search.size import size_target
from secateur.tasks import Evaluation, Task
from secateur.transforms import Resize

log = logging.getLogger(__name__)

_BISECTIONS = 7  # to under 1% of the original MACs
_ROUNDING = 1e-9
# The search stops where luck favoured it, so a size must pass by this many standard errors: 95%, one-sided.
_MARGIN = 1.645


def samples_to_resolve(budget: Budget, method: Method, task: Task) -> int:
    if not budget.amount:
        raise SecateurError(
            "no validation data can show that nothing at all is lost; max_drop must be above 0"
        )
    return task.samples_to_resolve(budget.amount) * _parts(method)


def _parts(method: Method) -> int:
    return 2 if method.needs_validation else 1


class DropSearch(Search):
    """Bisects the MACs. Accuracy depends on the weights, so each trial is a finished model."""

    def __post_init__(self) -> None:
        job, amount = self.job, self.budget.amount
        self._val = job.splits.val
        self._before = None if self._val is None else self._original(self._val)
        self._baseline = self._before.score if self._before else job.task.score(job.model, None)
        if self._before is None and 0 < self._baseline < 1 and self._baseline <= amount:
            raise SecateurError(
                f"`evaluate` gives {self._baseline:.3g}, so max_drop={amount:g} would let it fall "
                "to 0; give max_drop in the score's own units, or return a percentage"
            )

    def choose(self, scores: Any) -> Choice:
        job, progress = self.job, self.job.checkpoints / "drop"
        target = size_target(job, "keep_macs", self.round_to)
        low, high = replace(target, limit=0, round_to=self.round_to or 1, graded=False).least, target.limit
        trials: list[Notes] = progress.load() or []
        best, best_turn, limits = None, None, list[float]()

        def attempt(turn: int) -> Finished:
            own = job.within(f"trial-{turn}")
            return self.finish(
                own, scores, self.method.allocate(own, scores, replace(target, limit=limits[turn]))
            )

        for turn in track(range(_BISECTIONS if low < high else 0), "Searching sizes"):
            limits.append((low + high) / 2)
            finished = None
            if turn == len(trials):
                trials.append({"macs_limit": limits[turn], **self._verdict(finished := attempt(turn))})
                progress.save(trials)
            if trials[turn]["accepted"]:
                high, best, best_turn = limits[turn], finished, turn
            else:
                low = limits[turn]
        if best_turn is None:
            log.warning(
                "every cut that was tried may lose more than %g points, so nothing is pruned",
                self.budget.amount,
            )
            best, verdict = self._unpruned()
        else:
            best, verdict = best or attempt(best_turn), trials[best_turn]
        notes = {key: verdict[key] for key in ("drop", "drop_error", "drop_bound")}
        notes |= {"baseline": self._baseline, "validation_samples": self._before and len(self._before)}
        return Choice(best, notes | {"unit": job.task.unit, "trials": trials})

    def _unpruned(self) -> tuple[Finished, Notes]:
        if (executable := self.builder.uncut).precision != "float32":
            if (verdict := self._verdict(finished := self.uncut(executable)))["accepted"]:
                return finished, verdict
            executable = replace(self.builder.original, fault=f"{executable.precision} may lose too much")
        return self.uncut(executable), defaultdict(float)

    def _verdict(self, finished: Finished) -> Notes:
        loss = self._loss(self.builder.scored(finished.executable, finished.model, finished.plan[Resize]))
        return loss | {"accepted": loss["drop_bound"] <= self.budget.amount + _ROUNDING}

    def _loss(self, model: nn.Module) -> Notes:
        """The points that it has lost, and the most that it may have lost on other samples."""
        if self._before is None or self._val is None:
            drop = self._baseline - self.job.task.score(model, None)
            return {"drop": drop, "drop_error": None, "drop_bound": drop}
        val = self.job.splits.unfitted(self._val)
        if len(val) < len(self._val):  # training has met copies of some
            self._val, self._before = val, self._original(val)
            self._baseline = self._before.score
        (after,) = self.job.task.evaluate([model], val)
        drop, error = self._baseline - after.score, self._before.paired_error(after)
        return {"drop": drop, "drop_error": error, "drop_bound": drop + _MARGIN * error}

    def _original(self, val: Samples) -> Evaluation:
        (found,) = self.job.task.evaluate([self.job.model], val)
        least = samples_to_resolve(self.budget, self.method, self.job.task)
        have = len(found) * _parts(self.method)
        if have < least:
            raise SecateurError(
                f"{self.budget} needs {least:,} labelled validation samples, all different and none "
                f"fitted on, and there are {have:,}; give that many as `val`, "
                f"or {2 * least:,} as `data`, or allow a larger drop"
            )
        return found
