"""What a model costs, as a function of its groups' widths.

    cost = Σ over terms of count × Π over the term's axes of the share that stays

MACs, parameters, channels and latency all take this form. A layer that may be split has one more group, its
rank. At its full width the layer stays whole; below it, the terms of the halves replace the layer's own.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import lil_array
from torch import nn

from secateur.allocate.shapes import LayerShape, halves_of, shapes_of
from secateur.graph import Graph, Group, Layer
from secateur.graph.parts import Term
from secateur.transforms.factors import break_even_rank

LayerTerms = Callable[[LayerShape], Iterable[Term]]


class Cost:
    def __init__(
        self,
        graph: Graph,
        terms: Iterable[Term],
        unit: str,
        factors: Sequence[Layer] = (),
        layer_terms: LayerTerms = lambda _: (),
    ) -> None:
        """`layer_terms` gives the part of `terms` that is due to one layer."""
        self.unit, self.groups, terms = unit, list(graph.groups), list(terms)
        splits, shapes = [-1] * len(terms), shapes_of(graph) if factors else {}
        for layer in factors:
            whole, ranks = shapes[layer.op], _rank_group(graph, layer, self.groups)
            terms += [replace(term, count=-term.count) for term in layer_terms(whole)]
            terms += [term for half in halves_of(graph, layer, whole, ranks) for term in layer_terms(half)]
            splits += [len(self.groups)] * (len(terms) - len(splits))
            self.groups.append(ranks)
        self._splits = np.array(splits, int)
        self.sizes = np.array([group.size for group in self.groups], int)
        owner_of = replace(graph, groups=self.groups).owners
        self._ops = np.array([term.op for term in terms], int)
        products = [(term.count, [axis for axis in term.axes if axis is not None]) for term in terms]
        self._counts = np.array([count for count, _ in products], float)
        self._degree = max([1, *(len(axes) for _, axes in products)])
        loss = lil_array((len(products) * self._degree, len(self.sizes)))
        for row, (_, axes) in enumerate(products):
            for place, axis in enumerate(axes):
                owners, counts = np.unique(owner_of[axis], return_counts=True)
                for owner, count in zip(owners[owners >= 0], counts[owners >= 0], strict=True):
                    loss[row * self._degree + place, owner] = count / axis.size / self.sizes[owner]
        self._loss = loss.tocsr()
        self._gates = np.full(len(terms), -1)

    @property
    def whole(self) -> float:
        return self(self.sizes)

    def __call__(self, widths: np.ndarray) -> float:
        return round(float(self._running(widths) @ self._shares(widths).prod(-1)), 3)

    def gated(self, gates: dict[int, int]) -> Cost:
        """The cost if each of these operators is not run once the group that it maps to has a width of 0."""
        other = copy.copy(self)
        other._gates = np.array([gates.get(op, -1) for op in self._ops], int)
        return other

    def slopes(self, widths: np.ndarray) -> np.ndarray:
        """What one channel of each group costs, at these widths."""
        shares = self._shares(widths)
        return ((self._running(widths) * shares.prod(1))[:, None] / shares).ravel() @ self._loss

    def along(self, plans: np.ndarray, group: int, widths: np.ndarray) -> np.ndarray:
        """The part of the cost that depends on `group`, for each row of `plans` and each of its `widths`."""
        rates = self._loss[:, [group]].toarray().reshape(-1, self._degree)
        (terms,) = np.nonzero(rates.any(1) | (self._gates == group) | (self._splits == group))
        part, rates = copy.copy(self), rates[terms]
        part._counts, part._gates = self._counts[terms], self._gates[terms]
        part._splits = np.where(self._splits[terms] == group, -1, self._splits[terms])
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
        if group in self._splits:
            costs[:, widths == self.sizes[group]] = 0
        return costs

    def _running(self, widths: np.ndarray) -> np.ndarray:
        present, split = (np.insert(x, len(self.sizes), True, -1) for x in (widths > 0, widths < self.sizes))
        return self._counts * (present[..., self._gates] & split[..., self._splits])

    def _shares(self, widths: np.ndarray) -> np.ndarray:
        lost = (self._loss @ np.where(widths, self.sizes - widths, 0).T).T
        return 1 - lost.reshape(*widths.shape[:-1], len(self._counts), self._degree)


def _rank_group(graph: Graph, layer: Layer, earlier: list[Group]) -> Group:
    tape = graph.path.tape
    size = break_even_rank(tape.values[tape.ops[layer.op]["weight"]].shape)
    return Group(layer.name, 1 + sum(x.size for x in earlier) + np.arange(size), np.zeros(size, int))


def macs(graph: Graph, factors: Sequence[Layer] = ()) -> Cost:
    """Multiply-accumulates for one sample, in convolutions, linear layers and matrix products."""
    terms = (replace(term, count=term.count / graph.batch_size) for term in graph.path.macs)
    return Cost(graph, terms, "MACs", factors, lambda x: [Term(x.macs, x.axes, x.op)])


def parameters(graph: Graph, model: nn.Module, factors: Sequence[Layer] = ()) -> Cost:
    tape = graph.path.tape
    users = {value.name: tape.sole_user(number) for number, value in enumerate(tape.values)}
    terms = (
        Term(tensor.numel(), graph.tensors.get(name, []), -1 if (op := users.get(name)) is None else op)
        for name, tensor in model.named_parameters()
    )
    return Cost(graph, terms, "parameters", factors, lambda x: [Term(x.weights, x.axes, x.op)])


def channels(graph: Graph, factors: Sequence[Layer] = ()) -> Cost:
    return Cost(
        graph, (Term(group.size, [group.units]) for group in graph.groups), "prunable channels", factors
    )
