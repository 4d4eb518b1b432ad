"""Turn a budget into a width for each group. A budget is a ceiling, and need not be used up."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from secateur.engine.blocks import Block
from secateur.engine.cost import Cost
from secateur.engine.pareto import pareto_plans
from secateur.errors import BudgetError
from secateur.graph import Graph, Group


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
    """Round narrow groups and deep cuts more finely than `round_to`, since each channel then matters more."""
    by_rates: bool = False
    """Graded widths must follow each group's rate, which a step of 8 cannot in a group under 32."""

    @cached_property
    def options(self) -> list[np.ndarray]:
        """Each group's allowed widths, from its own downwards."""
        return self._options(fine=self.graded and self.limit <= self.fine_limit)

    @cached_property
    def fine_limit(self) -> float:
        """Odd widths run slowly, so they wait for a cut deep enough to pay for that, or to need them."""
        return max(self.cost.whole / 2, self.cost(np.array([x[-1] for x in self._options(fine=False)], int)))

    def _options(self, fine: bool) -> list[np.ndarray]:
        def widths(group: Group) -> list[int]:
            if not self.graded:
                return group.widths(self.round_to)
            narrow = 128 if fine else 32 if self.by_rates else 0
            multiple = 16 if group.size >= 256 else 4 if group.size < narrow else 8
            rounded = set(group.widths(min(self.round_to, multiple)))
            return [x for x in group.widths() if x in rounded or x == 4 or (fine and x < 16)]

        return [np.array(widths(group)) for group in self.graph.groups]

    @property
    def narrowest(self) -> np.ndarray:
        return np.array([widths[-1] for widths in self.options], int)

    @cached_property
    def least(self) -> float:
        widths = self.narrowest
        widths[[block.last_group for block in self.blocks]] = 0
        return self.cost_with_blocks(widths)

    @cached_property
    def cost_with_blocks(self) -> Cost:
        """A width of 0 in a block's last group stands for the removal of that block."""
        return self.cost.gated({op: block.last_group for block in self.blocks for op in block.call.ops})

    def is_met(self, widths: np.ndarray) -> bool:
        return self.cost(widths) <= self.limit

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


class Front:
    """The least harmful plan under each limit. `damage[g][k]` is that of group `g` losing `k` channels."""

    def __init__(self, target: Target, damage: list[np.ndarray]) -> None:
        self._target, cost = target, target.cost_with_blocks
        removable = {block.last_group for block in target.blocks}
        self._plans: list[tuple[float, float, np.ndarray]] = []
        # A light cut may still take a deep one's finer widths, or it could come out the worse of the two.
        for limit in [np.inf, target.fine_limit] if target.graded else [np.inf]:
            allowed = replace(target, limit=limit).options
            options = [np.append(x, 0) if g in removable else x for g, x in enumerate(allowed)]
            # Where nothing is seen to matter, as in an untrained network, the cut spreads evenly.
            harm = [
                curve[widths[0] - widths] + 1e-9 * max(curve[-1], 1e-21) * (widths[0] - widths) / (widths + 1)
                for curve, widths in zip(damage, options, strict=True)
            ]
            found = (
                (total, cost(plan), plan)
                for plan, total in zip(*pareto_plans(cost, options, harm), strict=True)
            )
            self._plans += [entry for entry in found if entry[1] <= limit]

    def under(self, limit: float) -> tuple[np.ndarray, list[Block]]:
        """The widths, and the blocks to remove."""
        replace(self._target, limit=limit).require_reachable()
        *_, plan = min((entry for entry in self._plans if entry[1] <= limit), key=lambda entry: entry[:2])
        gone = [block for block in self._target.blocks if not plan[block.last_group]]
        return np.where(plan, plan, self._target.cost.sizes), gone


def by_priority(target: Target, priority: list[np.ndarray]) -> np.ndarray:
    """Remove channels, the lowest priority first, until the target is met. Then give back those that fit.

    `priority[g][k]` is that of the channel that group `g` loses after losing `k`. This is how a method
    searches its own knob: the priority is the rate or threshold at which that channel would go.
    """
    target.require_reachable()
    target = replace(target, by_rates=True)
    steps = sorted(
        (price, group)
        for group, (values, widths) in enumerate(zip(priority, target.options, strict=True))
        for price in np.maximum.accumulate(values)[widths[0] - widths[1:] - 1].tolist()
    )
    turns = np.array([group for _, group in steps], int)

    def taken_by(count: int) -> np.ndarray:
        return np.bincount(turns[:count], minlength=len(priority))

    def widths_after(taken: np.ndarray) -> np.ndarray:
        return np.array([widths[count] for widths, count in zip(target.options, taken, strict=True)], int)

    needed = bisect_left(range(len(turns)), True, key=lambda n: target.is_met(widths_after(taken_by(n))))
    taken, settled = taken_by(needed), set()
    for group in turns[:needed][::-1]:
        if group not in settled:
            taken[group] -= 1
            if not target.is_met(widths_after(taken)):
                taken[group] += 1
                settled.add(group)
    return widths_after(taken)


def uniformly(target: Target) -> np.ndarray:
    """The same rate in each group."""
    return by_priority(target, [np.arange(1, group.size + 1) / group.size for group in target.graph.groups])
