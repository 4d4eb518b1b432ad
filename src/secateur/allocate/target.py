"""A ceiling on a cost, which need not be used up, and the widths from which to meet it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secateur.allocate.cost import Cost
from secateur.errors import BudgetError
from secateur.graph import Graph, Group
from secateur.transforms import Block


@dataclass(frozen=True)
class Target:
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
