"""Meet a budget: choose the targets for which a method plans."""

from secateur.backends import Stopwatch
from secateur.budget import Budget
from secateur.methods import Job, Method
from secateur.search.base import Choice, Search
from secateur.search.drop import DropSearch
from secateur.search.size import SizeSearch
from secateur.search.speed import SpeedSearch


def search_for(
    job: Job, method: Method, budget: Budget, round_to: int | None, stopwatch: Stopwatch
) -> Search:
    kind = {"max_drop": DropSearch, "speedup": SpeedSearch}.get(budget.kind, SizeSearch)
    return kind(job, method, budget, round_to, stopwatch)
