"""Meeting a budget: the searches that choose which targets to give a method."""

from secateur.budget import Budget
from secateur.deploy import Runtime
from secateur.errors import SecateurError
from secateur.goals.drop import meet_drop
from secateur.goals.outcome import Outcome
from secateur.goals.size import meet_size
from secateur.goals.speed import meet_speed
from secateur.goals.stopwatch import Stopwatch
from secateur.methods import Job, Method


def meet(
    job: Job, method: Method, budget: Budget, *, round_to: int | None = None, runtime: Runtime | None = None
) -> Outcome:
    if round_to is not None and (type(round_to) is not int or round_to < 1):
        raise SecateurError(f"round_to must be a whole number of at least 1, not {round_to!r}")
    search = {"max_drop": meet_drop, "speedup": meet_speed}.get(budget.kind, meet_size)
    return search(job, method, budget, round_to, Stopwatch(job, runtime))


__all__ = ["Outcome", "meet"]
