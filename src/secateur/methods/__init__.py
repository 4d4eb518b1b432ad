"""Pruning methods: each goes through the same stages in its own way."""

from secateur.errors import SecateurError
from secateur.methods.adaptive import Adaptive
from secateur.methods.auto import Auto
from secateur.methods.base import Method
from secateur.methods.baselines import FPGM, L1
from secateur.methods.cluster import Cluster
from secateur.methods.job import Job
from secateur.methods.rank import Rank
from secateur.methods.similarity import Similarity
from secateur.methods.slimming import Slimming

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Auto, Adaptive, Rank, Cluster, Slimming, Similarity, L1, FPGM)
}


def method_named(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise SecateurError(f"there is no method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]()
