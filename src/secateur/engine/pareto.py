"""Minimise the sum of the groups' damage under a ceiling on cost, for all ceilings at once.

This is Nemhauser and Ullmann's dynamic programme for the knapsack: vary one group in every plan so far, and
keep the plans that no cheaper one beats. Costs here are products of widths, so one sweep is not exact. It is
repeated, and the runners-up stay while there is room. The search never sees the budget, so a looser budget
cannot give a worse plan.
"""

import numpy as np

from secateur.engine.cost import Cost

_PLANS = 1024
_SWEEPS = 3


def pareto_plans(
    cost: Cost, options: list[np.ndarray], damage: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of widths, and their damage. `damage[g][k]` is that of the width `options[g][k]`."""
    choices = np.zeros((1, len(options)), int)
    plans, costs = cost.sizes[None], np.array([cost.whole])
    # Going backwards, a block's fate is known before its inner widths are chosen.
    for group in list(reversed(range(len(options)))) * _SWEEPS:
        others = _total(damage, choices, skipping=group)
        own = cost.along(plans, group, options[group])
        varied = costs[:, None] + (own - np.take_along_axis(own, choices[:, [group]], 1))
        # Plans that differ only in this group would give the same candidates.
        parents = np.unique(others + 1j * varied[:, 0].astype(np.float32), return_index=True)[1]
        varied, harm = varied[parents].ravel(), (others[parents, None] + damage[group]).ravel()
        kept = _survivors(varied, harm)
        rows, picks = parents[kept // len(options[group])], kept % len(options[group])
        plans, choices, costs = plans[rows], choices[rows], varied[kept]
        plans[:, group], choices[:, group] = options[group][picks], picks
    return plans, _total(damage, choices)


def _total(damage: list[np.ndarray], choices: np.ndarray, skipping: int | None = None) -> np.ndarray:
    terms = (curve[choices[:, group]] for group, curve in enumerate(damage) if group != skipping)
    return sum(terms, np.zeros(len(choices)))


def _survivors(costs: np.ndarray, damage: np.ndarray) -> np.ndarray:
    """The Pareto front, thinned if it is too long, or else filled up with the plans nearest to it."""
    order = np.argsort(costs)
    costs, damage = costs[order], damage[order]
    best = np.minimum.accumulate(damage)
    on_front = np.diff(best, prepend=np.inf) < 0
    if on_front.sum() <= _PLANS:
        regret = ~on_front * damage / (best + 1e-100)
        return order[np.argsort(regret)[:_PLANS]]
    # The square root gives deep cuts finer steps. The cheapest plan has a step to itself.
    root = np.sqrt(costs[on_front] - costs[0])
    steps = np.ceil(root / root[-1] * (_PLANS - 1))
    return order[on_front][np.diff(steps, append=np.inf) > 0]
