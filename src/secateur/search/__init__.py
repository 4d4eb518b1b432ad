"""Meet a budget: choose the targets for which a method plans."""

from secateur.budget import Budget
from secateur.deploy import Builder
from secateur.methods import Job, Method
from secateur.search.base import Choice, Finished, Search
from secateur.search.drop import DropSearch
from secateur.search.size import SizeSearch
from secateur.search.speed import SpeedSearch


def search_for(job: Job, method: Method, budget: Budget, round_to: int | None, builder: Builder) -> Search:
    kind = {"max_drop": DropSearch, "speedup": SpeedSearch}.get(budget.kind, SizeSearch)
    return kind(job, method, budget, round_to, builder)
