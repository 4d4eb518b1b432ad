"""Widths from a method's own knob: a rate, a threshold or shares."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from secateur.allocate.target import Target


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


def in_proportion(target: Target, shares: list[float]) -> np.ndarray:
    """Widths whose removals are in these proportions. What a group cannot give is shared out again."""
    turns = [
        np.arange(1, g.size + 1) / max(s, 1e-9) for g, s in zip(target.graph.groups, shares, strict=True)
    ]
    return by_priority(target, turns)
