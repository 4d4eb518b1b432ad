"""What a model costs, as a function of its groups' widths."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.sparse import lil_array
from torch import nn

from secateur.graph import Graph
from secateur.graph.parts import Term


class Cost:
    """A sum of terms, each the product of the shares of its axes that stay."""

    def __init__(self, graph: Graph, terms: Iterable[Term], unit: str) -> None:
        self.unit = unit
        self.sizes = np.array([group.size for group in graph.groups], int)
        terms = list(terms)
        self._ops = np.array([term.op for term in terms], int)
        factors = [(term.count, [axis for axis in term.axes if axis is not None]) for term in terms]
        self._counts = np.array([count for count, _ in factors], float)
        self._degree = max([1, *(len(axes) for _, axes in factors)])
        loss = lil_array((len(factors) * self._degree, len(self.sizes)))
        for row, (_, axes) in enumerate(factors):
            for place, axis in enumerate(axes):
                owners, counts = np.unique(graph.owners[axis], return_counts=True)
                for owner, count in zip(owners[owners >= 0], counts[owners >= 0], strict=True):
                    loss[row * self._degree + place, owner] = count / axis.size / self.sizes[owner]
        self._loss = loss.tocsr()
        self._loss_by_group = loss.T.tocsr()

    @property
    def whole(self) -> float:
        return self(self.sizes)

    def __call__(self, widths: np.ndarray) -> float:
        return round(float(self._counts @ self._shares(widths).prod(1)), 3)

    def without(self, ops: Iterable[int]) -> "Cost":
        """The cost if these operators are not run."""
        rest = copy.copy(self)
        rest._counts = self._counts * ~np.isin(self._ops, list(ops))
        return rest

    def slopes(self, widths: np.ndarray) -> np.ndarray:
        """What one channel of each group costs, at these widths."""
        shares = self._shares(widths)
        return self._loss_by_group @ ((self._counts * shares.prod(1))[:, None] / shares).ravel()

    def _shares(self, widths: np.ndarray) -> np.ndarray:
        return 1 - (self._loss @ (self.sizes - widths)).reshape(-1, self._degree)


def macs(graph: Graph) -> Cost:
    """Multiply-accumulates for one sample, in convolutions, linear layers and matrix products."""
    return Cost(graph, (replace(t, count=t.count / graph.batch_size) for t in graph.route.macs), "MACs")


def parameters(graph: Graph, model: nn.Module) -> Cost:
    terms = (Term(tensor.numel(), graph.tensors.get(name, [])) for name, tensor in model.named_parameters())
    return Cost(graph, terms, "parameters")


def channels(graph: Graph) -> Cost:
    return Cost(graph, (Term(group.size, [group.units]) for group in graph.groups), "prunable channels")
