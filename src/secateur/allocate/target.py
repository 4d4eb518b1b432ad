"""A ceiling on a cost, which need not be used up, and the widths from which to meet it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from secateur.allocate.cost import Cost
from secateur.errors import BudgetError
from secateur.graph import Graph, Group, Layer
from secateur.transforms import Block, Factorise, Freedom, Plan, RemoveBlocks, Resize


@dataclass(frozen=True)
class Target:
    graph: Graph
    cost: Cost
    limit: float
    round_to: int = 1
    blocks: Sequence[Block] = ()
    """Those that may go whole."""
    graded: bool = False
    """Round narrow groups, ranks and deep cuts more finely than `round_to`: each channel matters more."""
    by_rates: bool = False
    """Graded widths must follow each group's rate, which a step of 8 cannot in a group under 32."""
    smaller: Mapping[Resize, Cost] = field(default_factory=dict)
    """The same cost at each smaller input that is allowed, from the largest down."""

    @classmethod
    def of(cls, graph: Graph, freedom: Freedom, measure: Callable[[Graph, Sequence[Layer]], Cost]) -> Target:
        """With a limit that needs no cut."""
        cost = measure(graph, freedom.factors)
        smaller = {resize: measure(resized, freedom.factors) for resize, resized in freedom.sizes.items()}
        return cls(graph, cost, cost.whole, blocks=freedom.blocks, smaller=smaller)

    def at(self, resize: Resize) -> Target:
        """With the input's size settled."""
        return replace(self, cost=self.smaller.get(resize, self.cost), smaller={})

    def plan(
        self, importance: Mapping[Group, np.ndarray], widths: np.ndarray, resize: Resize, **notes: Any
    ) -> Plan:
        """`widths` has the ranks after the channels, and a 0 for the last group of each block that goes."""
        widths = self.without_idle_splits(widths)
        gone, count = [x for x in self.blocks if not widths[x.last_group]], len(self.graph.groups)
        ranks = {
            group.name: int(rank)
            for group, rank in zip(self.cost.groups[count:], widths[count:], strict=True)
            if rank < group.size and not group.name.startswith(tuple(f"{x.name}." for x in gone))
        }
        selection = self.graph.best(importance, np.where(widths, widths, self.cost.sizes)[:count])
        others = RemoveBlocks([x.name for x in gone]), Factorise(ranks)
        return Plan.keeping(self.graph, selection, *others, resize, **notes)

    @cached_property
    def options(self) -> list[np.ndarray]:
        """Each group's allowed widths, from its own downwards."""
        return self._options(fine=self.graded and self.limit <= self.fine_limit)

    @cached_property
    def fine_limit(self) -> float:
        """Odd widths run slowly, so they wait for a cut deep enough to pay for that, or to need them."""
        return max(self.cost.whole / 2, self.cost(np.array([x[-1] for x in self._options(fine=False)], int)))

    def _options(self, fine: bool) -> list[np.ndarray]:
        def widths(group: Group, is_rank: bool) -> list[int]:
            if not self.graded:
                return group.widths(self.round_to)
            narrow = 128 if fine or is_rank else 32 if self.by_rates else 0
            multiple = 16 if group.size >= 256 else 4 if group.size < narrow else 8
            rounded = set(group.widths(min(self.round_to, multiple)))
            return [x for x in group.widths() if x in rounded or x == 4 or (fine and x < 16)]

        return [np.array(widths(x, n >= len(self.graph.groups))) for n, x in enumerate(self.cost.groups)]

    @property
    def narrowest(self) -> np.ndarray:
        return np.array([widths[-1] for widths in self.options], int)

    @cached_property
    def least(self) -> float:
        if self.smaller:
            return min(self.at(resize).least for resize in (Resize(), *self.smaller))
        return self.cost_with_blocks(self.cheapest)

    @property
    def cheapest(self) -> np.ndarray:
        """Widths for `plan`."""
        widths = self.without_idle_splits(self.narrowest)
        widths[[block.last_group for block in self.blocks]] = 0
        return widths

    def without_idle_splits(self, widths: np.ndarray) -> np.ndarray:
        """A layer that has lost enough channels is cheaper whole than at its rank."""
        widths = widths.copy()
        for group in range(len(self.graph.groups), len(widths)):
            if self.cost.along(widths[None], group, widths[[group]]).item() >= 0:
                widths[group] = self.cost.sizes[group]
        return widths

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
