"""What a model costs, as a function of its groups' widths.

    cost = Σ over terms of count × Π over the term's axes of the share that stays

MACs, parameters, channels and latency all take this form.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.sparse import lil_array
from torch import nn

from secateur.graph import Graph
from secateur.graph.parts import Term


class Cost:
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
        self._gates = np.full(len(terms), -1)

    @property
    def whole(self) -> float:
        return self(self.sizes)

    def __call__(self, widths: np.ndarray) -> float:
        return round(float(self._running(widths) @ self._shares(widths).prod(-1)), 3)

    def gated(self, gates: dict[int, int]) -> "Cost":
        """The cost if each of these operators is not run once the group that it maps to has a width of 0."""
        other = copy.copy(self)
        other._gates = np.array([gates.get(op, -1) for op in self._ops], int)
        return other

    def slopes(self, widths: np.ndarray) -> np.ndarray:
        """What one channel of each group costs, at these widths."""
        shares = self._shares(widths)
        return ((self._counts * shares.prod(1))[:, None] / shares).ravel() @ self._loss

    def along(self, plans: np.ndarray, group: int, widths: np.ndarray) -> np.ndarray:
        """The part of the cost that depends on `group`, for each row of `plans` and each of its `widths`."""
        rates = self._loss[:, [group]].toarray().reshape(-1, self._degree)
        (terms,) = np.nonzero(rates.any(1) | (self._gates == group))
        part, rates = copy.copy(self), rates[terms]
        part._counts, part._gates = self._counts[terms], self._gates[terms]
        part._loss = self._loss[(terms[:, None] * self._degree + np.arange(self._degree)).ravel()]
        plans = np.where(np.arange(len(self.sizes)) == group, self.sizes, plans)
        # Each term is a polynomial in the number of channels that the group loses.
        shares, powers = part._shares(plans), [part._running(plans)]
        for place in range(self._degree):
            pairs = zip([*powers, 0], [0, *powers], strict=True)
            powers = [same * shares[..., place] - lower * rates[:, place] for same, lower in pairs]
        lost = np.vander((self.sizes[group] - widths).astype(float), len(powers), increasing=True)
        costs = np.stack([power.sum(1) for power in powers], 1) @ lost.T
        costs[:, widths == 0] = powers[0][:, part._gates != group].sum(1, keepdims=True)
        return costs

    def _running(self, widths: np.ndarray) -> np.ndarray:
        return self._counts * np.insert(widths > 0, len(self.sizes), True, -1)[..., self._gates]

    def _shares(self, widths: np.ndarray) -> np.ndarray:
        lost = (self._loss @ np.where(widths, self.sizes - widths, 0).T).T
        return 1 - lost.reshape(*widths.shape[:-1], len(self._counts), self._degree)


def macs(graph: Graph) -> Cost:
    """Multiply-accumulates for one sample, in convolutions, linear layers and matrix products."""
    return Cost(graph, (replace(t, count=t.count / graph.batch_size) for t in graph.path.macs), "MACs")


def parameters(graph: Graph, model: nn.Module) -> Cost:
    terms = (Term(tensor.numel(), graph.tensors.get(name, [])) for name, tensor in model.named_parameters())
    return Cost(graph, terms, "parameters")


def channels(graph: Graph) -> Cost:
    return Cost(graph, (Term(group.size, [group.units]) for group in graph.groups), "prunable channels")
