"""Time rivals against each other on a machine whose speed drifts."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secateur.backends.base import Runner
from secateur.progress import track

MIN_ROUNDS = 9
_WARM_UP_CALLS = 3
_TURN_SECONDS = 0.02  # longer than a scheduler's time slice, and shorter than most drifts

Clock = Callable[[], float]


@dataclass(frozen=True)
class Latency:
    median_ms: float
    quartiles_ms: tuple[float, float]
    speedup: float
    """Over the first runner: the median of the ratios within each round."""
    speedup_interval: tuple[float, float]
    """A 95% confidence interval for `speedup`."""
    rounds: int


def benchmark(
    runners: Sequence[Runner], seconds: float = 2.0, *, clock: Clock = time.perf_counter
) -> list[Latency]:
    """Warm up, then give each runner a short turn per round, for `seconds` in all and at least `MIN_ROUNDS`.

    A round's turns are close in time and equally long, so other load slows them alike and leaves their ratio.
    """
    warm = [min(_seconds_per_call(run, 0, clock) for _ in range(_WARM_UP_CALLS)) for run in runners]
    turn = max(_TURN_SECONDS, *warm)
    order, shuffler = list(range(len(runners))), random.Random(0)
    rounds: list[list[float]] = []
    start = clock()
    for least in track(range(1, MIN_ROUNDS + 1), "Timing"):
        while len(rounds) < least or clock() < start + seconds * least / MIN_ROUNDS:
            shuffler.shuffle(order)  # a fixed order could fall into step with a periodic load
            times = {i: _seconds_per_call(runners[i], turn - warm[i] / 2, clock) for i in order}
            rounds.append([times[i] for i in sorted(times)])
    columns = np.array(rounds).T
    return [summary(column, columns[0]) for column in columns]


def _seconds_per_call(run: Runner, at_least: float, clock: Clock) -> float:
    start, calls = clock(), 0
    while True:
        run()
        calls += 1
        if (elapsed := clock() - start) >= at_least:
            return elapsed / calls


def summary(seconds: np.ndarray, baseline: np.ndarray) -> Latency:
    low, median, high = np.quantile(1000 * seconds, [0.25, 0.5, 0.75]).tolist()
    ratios = np.sort(baseline / seconds)
    # How many ratios fall below the true median is binomial, whatever the noise is like.
    outside = max(0, int((len(ratios) - 1 - 1.96 * len(ratios) ** 0.5) / 2))
    interval = (float(ratios[outside]), float(ratios[-1 - outside]))
    return Latency(median, (low, high), float(np.median(ratios)), interval, len(ratios))
