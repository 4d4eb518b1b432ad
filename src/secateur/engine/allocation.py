"""Turn a budget into a width for each group."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import isotonic_regression

from secateur.engine.blocks import Block
from secateur.engine.cost import Cost
from secateur.errors import BudgetError
from secateur.graph import Graph, Group

TOLERANCE = 0.01
"""How far under its limit a result may fall, as a share of the original cost."""


@dataclass(frozen=True)
class Target:
    """A limit on a cost, and the widths from which to meet it."""

    graph: Graph
    cost: Cost
    limit: float
    round_to: int = 1
    blocks: Sequence[Block] = ()
    """Those that may go whole."""
    graded: bool = False
    """Round narrow groups more finely than `round_to`, since each of their channels matters more."""

    @cached_property
    def options(self) -> list[np.ndarray]:
        """Each group's allowed widths, from its own downwards."""
        return [np.array(self._widths(group)) for group in self.graph.groups]

    def _widths(self, group: Group) -> list[int]:
        if not self.graded:
            return group.widths(self.round_to)
        multiple = min(self.round_to, 16 if group.size >= 256 else 8 if group.size >= 128 else 4)
        rounded = set(group.widths(multiple))
        return [width for width in group.widths() if width in rounded or (width < 16 and multiple <= 4)]

    @property
    def narrowest(self) -> np.ndarray:
        return np.array([widths[-1] for widths in self.options], int)

    @cached_property
    def least(self) -> float:
        return self.without(self.blocks).cost(self.narrowest)

    def without(self, blocks: Sequence[Block]) -> "Target":
        """The target for the widths, once these blocks have gone and the others stay."""
        return replace(self, cost=self.cost.without(op for b in blocks for op in b.call.ops), blocks=())

    def is_met(self, widths: np.ndarray) -> bool:
        return self.cost(widths) <= self.limit

    def is_close(self, widths: np.ndarray) -> bool:
        return self.cost(widths) >= self.limit - TOLERANCE * self.cost.whole

    def require_reachable(self) -> None:
        if self.least <= self.limit:
            return
        reasons = Counter(frozen.reason for frozen in self.graph.frozen)
        frozen = "; ".join(f"{count} layer(s) because {reason}" for reason, count in reasons.most_common(3))
        share = np.ceil(1000 * self.least / self.cost.whole) / 10
        raise BudgetError(
            f"cannot get down to {self.limit:,.0f} {self.cost.unit}: the smallest model has "
            f"{self.least:,.0f} ({share}% of the original). Frozen: {frozen or 'nothing'}"
        )


def by_damage(target: Target, damage: list[np.ndarray]) -> np.ndarray:
    """The widths that do least harm. `damage[g][k]` is that of removing `k` channels from group `g`."""
    prices = []
    for curve, widths in zip(damage, target.options, strict=True):
        removed = -np.diff(widths)
        rise = np.diff(curve[widths[0] - widths]) / removed
        # The convex hull lets a dear step be taken for the sake of the cheap ones behind it.
        hull = isotonic_regression(rise, weights=removed).x.clip(0) if len(rise) else rise
        # Where nothing is seen to matter, as in an untrained network, the cut spreads evenly.
        prices.append(hull + (1e-9 * max(curve[-1], 1e-30) + 1e-30) / widths[1:] ** 2)
    return _topped_up(target, damage, _Walk(target, prices, per_cost=True).widths)


def _topped_up(target: Target, damage: list[np.ndarray], widths: np.ndarray) -> np.ndarray:
    """Spend what the last step left of the budget on the steps back that undo most damage for their cost."""
    while True:
        spent, offers = target.cost(widths), []
        slopes = target.cost.slopes(widths)
        for group, (curve, options, width) in enumerate(zip(damage, target.options, widths, strict=True)):
            for wider in options[options > width][-1:]:
                gain, price = curve[-1 - width] - curve[-1 - wider], slopes[group] * (wider - width)
                if gain > 0 and 0 < price <= target.limit - spent:
                    offers.append((gain / price, group, wider))
        trials = (
            np.where(np.arange(len(widths)) == g, w, widths) for _, g, w in sorted(offers, reverse=True)
        )
        if (better := next(filter(target.is_met, trials), None)) is None:
            return widths
        widths = better


def with_blocks_by_damage(target: Target, damage: list[np.ndarray]) -> tuple[np.ndarray, list[Block]]:
    """The widths, and the blocks to remove. Each block goes if that lowers the damage of the whole plan."""
    target.require_reachable()

    def harm_of(block: Block) -> float:
        return damage[block.last_group][-1]

    def plan_without(blocks: list[Block]) -> tuple[float, np.ndarray, list[Block]]:
        rest = target.without(blocks)
        if rest.least > rest.limit:
            return np.inf, rest.narrowest, blocks
        widths = by_damage(rest, damage)
        narrowing = sum(curve[-1 - width] for curve, width in zip(damage, widths, strict=True))
        return narrowing + sum(map(harm_of, blocks)), widths, blocks

    best = plan_without([])
    saving = {block: target.cost.whole - target.without([block]).cost.whole for block in target.blocks}
    for block in sorted(target.blocks, key=lambda block: harm_of(block) / max(saving[block], 1e-9)):
        if harm_of(block) <= best[0] and (trial := plan_without([*best[2], block]))[0] <= best[0]:
            best = trial
    return best[1:]


def by_priority(target: Target, priority: list[np.ndarray]) -> np.ndarray:
    """Remove channels, the lowest priority first, until the target is met.

    `priority[g][k]` is that of the channel that group `g` loses after losing `k`. This is how a method
    searches its own knob: the priority is the rate or threshold at which that channel would go.
    """
    prices = [
        np.maximum.accumulate(values)[widths[0] - widths[1:] - 1]
        for values, widths in zip(priority, target.options, strict=True)
    ]
    return _Walk(target, prices, per_cost=False).widths


def uniformly(target: Target) -> np.ndarray:
    """The same rate in each group."""
    return by_priority(target, [np.arange(1, group.size + 1) / group.size for group in target.graph.groups])


class _Walk:
    """Step down one group's widths at a time, the cheapest first, and stop close under the limit."""

    def __init__(self, target: Target, prices: list[np.ndarray], per_cost: bool) -> None:
        target.require_reachable()
        self.target, self.per_cost = target, per_cost
        self.prices = [np.append(price, np.inf) for price in prices]
        self.taken = np.zeros(len(prices), int)
        self.widths = target.cost.sizes.copy()
        self.next_price = np.array([price[0] for price in self.prices])
        self._descend()
        if not target.is_close(self.widths):
            self._give_back()

    def _move(self, group: int, steps: int) -> None:
        self.taken[group] += steps
        self.widths[group] = self.target.options[group][self.taken[group]]
        self.next_price[group] = self.prices[group][self.taken[group]]

    def _descend(self) -> None:
        while not self.target.is_met(self.widths):
            slopes = self.target.cost.slopes(self.widths)
            usable = np.flatnonzero((slopes > 0) & np.isfinite(self.next_price))
            prices = self.next_price[usable] / (slopes[usable] if self.per_cost else 1)
            overshoots = {}
            for group in usable[np.argsort(prices, kind="stable")]:
                self._move(group, 1)
                if self.target.is_close(self.widths):
                    break
                overshoots[group] = self.target.cost(self.widths)
                self._move(group, -1)
            else:
                self._move(max(overshoots, key=overshoots.__getitem__), 1)

    def _give_back(self) -> None:
        """Every last step overshot. Try to trade steps in one group for steps in another."""
        best, best_cost = self.taken.copy(), self.target.cost(self.widths)
        for extra, deeper in [(0, 0), *((n, g) for n in (1, 2, 3) for g in range(len(self.taken)))]:
            start = self.taken.copy()
            if start[deeper] + extra >= len(self.target.options[deeper]):
                continue
            self._move(deeper, extra)
            for group in np.argsort(-self.next_price):
                while self.taken[group] and (group != deeper or not extra):
                    self._move(group, -1)
                    if not self.target.is_met(self.widths):
                        self._move(group, 1)
                        break
            if self.target.is_close(self.widths):
                return
            if (cost := self.target.cost(self.widths)) > best_cost:
                best, best_cost = self.taken.copy(), cost
            self._go_to(start)
        self._go_to(best)

    def _go_to(self, taken: np.ndarray) -> None:
        for group, steps in enumerate(taken - self.taken):
            self._move(group, steps)
