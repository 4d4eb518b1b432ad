"""The Pareto front of cost and damage: for all limits at once,

    minimise Σ damage[g](width[g])  such that  cost(widths) ≤ limit

This is Nemhauser and Ullmann's (1969) dynamic programme for the knapsack: vary one group in every plan so
far, and keep the plans that no cheaper one beats. Costs here are products of widths, so the sweep is
repeated, and the runners-up stay while there is room. The search never sees the limit, so a looser one cannot
give a worse plan.
"""

from dataclasses import replace

import numpy as np

from secateur.allocate.cost import Cost
from secateur.allocate.target import Target
from secateur.calibration import EngineConfig


class ParetoFront:
    """The least harmful plan under each limit. `damage[g][k]` is that of group `g` losing `k` channels."""

    def __init__(self, target: Target, damage: list[np.ndarray], config: EngineConfig) -> None:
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
                for plan, total in zip(*pareto_plans(cost, options, harm, config), strict=True)
            )
            self._plans += [entry for entry in found if entry[1] <= limit]

    def under(self, limit: float) -> tuple[float, np.ndarray]:
        """The damage, and widths for `Target.plan`."""
        replace(self._target, limit=limit).require_reachable()
        damage, _, widths = min((x for x in self._plans if x[1] <= limit), key=lambda x: x[:2])
        return damage, widths


def pareto_plans(
    cost: Cost, options: list[np.ndarray], damage: list[np.ndarray], config: EngineConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of widths, and their damage. `damage[g][k]` is that of the width `options[g][k]`."""
    choices = np.zeros((1, len(options)), int)
    plans, costs = cost.sizes[None], np.array([cost.whole])
    # Going backwards, a block's fate is known before its inner widths are chosen.
    for group in list(reversed(range(len(options)))) * config.pareto_sweeps:
        others = _total(damage, choices, skipping=group)
        own = cost.along(plans, group, options[group])
        varied = costs[:, None] + (own - np.take_along_axis(own, choices[:, [group]], 1))
        # Plans that differ only in this group would give the same candidates.
        parents = np.unique(others + 1j * varied[:, 0].astype(np.float32), return_index=True)[1]
        varied, harm = varied[parents].ravel(), (others[parents, None] + damage[group]).ravel()
        kept = _survivors(varied, harm, config.pareto_plans)
        rows, picks = parents[kept // len(options[group])], kept % len(options[group])
        plans, choices, costs = plans[rows], choices[rows], varied[kept]
        plans[:, group], choices[:, group] = options[group][picks], picks
    return plans, _total(damage, choices)


def _total(damage: list[np.ndarray], choices: np.ndarray, skipping: int | None = None) -> np.ndarray:
    terms = (curve[choices[:, group]] for group, curve in enumerate(damage) if group != skipping)
    return sum(terms, np.zeros(len(choices)))


def _survivors(costs: np.ndarray, damage: np.ndarray, most: int) -> np.ndarray:
    """The Pareto front, thinned if it is too long, or else filled up with the plans nearest to it."""
    order = np.argsort(costs)
    costs, damage = costs[order], damage[order]
    best = np.minimum.accumulate(damage)
    on_front = np.diff(best, prepend=np.inf) < 0
    if on_front.sum() <= most:
        regret = ~on_front * damage / (best + 1e-100)
        return order[np.argsort(regret)[:most]]
    # The square root gives deep cuts finer steps. The cheapest plan has a step to itself.
    root = np.sqrt(costs[on_front] - costs[0])
    steps = np.ceil(root / root[-1] * (most - 1))
    return order[on_front][np.diff(steps, append=np.inf) > 0]
