"""How the output depends on the channels x that each consumer takes in.

With v a random direction among the outputs y, which the task shapes, g = ∂(v · y)/∂x and G = E[ggᵀ]. An error
e in x then moves the output by about eᵀGe. G is the gradient factor of K-FAC (Martens and Grosse 2015).
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial

import torch

from secateur import distributed
from secateur.calibration import heap
from secateur.calibration.batches import Calibration, RecordedBatch
from secateur.calibration.gradients import DifferentiableRun, Tap, hidden_outputs
from secateur.calibration.norms import NORMS, moved_by_statistics
from secateur.calibration.products import add_moment, mirrored, require_finite
from secateur.calibration.statistics import InputStats, Statistics, empty_statistics, keyed_consumers
from secateur.data import Samples
from secateur.tasks import Task

Observer = Callable[[InputStats, torch.Tensor, torch.Tensor], None]
Watcher = Callable[[torch.Tensor, torch.Tensor], Callable[[torch.Tensor], None]]
"""Shown a value and its operator's first input, it gives what is to be shown that value's gradient."""


class Curvature:
    def __init__(self, stats: InputStats) -> None:
        self.stats = stats
        self.grad_moment = torch.zeros_like(stats.covariance)
        """G, summed over positions."""

    def observe(self, values: torch.Tensor, gradient: torch.Tensor, samples: int) -> None:
        self.stats.observe(values, samples)
        table = self.stats.table(gradient)
        if len(rows := self.stats.sampled(table, samples)):
            add_moment(self.grad_moment, rows, len(table) / len(rows))

    def finish(self) -> None:
        self.stats.finish()
        if self.stats.can_compensate:
            self.grad_moment = mirrored(self.grad_moment)
        require_finite(distributed.total(self.grad_moment))

    @cached_property
    def precision(self) -> torch.Tensor:
        """The inverse of the channels' covariance."""
        return torch.cholesky_inverse(torch.linalg.cholesky(self.stats.damped_covariance())).float()


def collect_curvature(
    calibration: Calibration, task: Task, samples: Samples, watchers: Mapping[int, Watcher] = {}
) -> tuple[Statistics, list[Curvature]]:
    """`watchers`, by value, share the passes."""
    statistics = empty_statistics(calibration)
    curvatures = {stats: Curvature(stats) for stats in statistics.values()}

    def observe(samples: int, stats: InputStats, values: torch.Tensor, gradient: torch.Tensor) -> None:
        curvatures[stats].observe(values, gradient, samples)

    for recorded in calibration.passes(samples, "Gathering statistics"):
        back_propagate(recorded, task, watchers, statistics, partial(observe, recorded.batch.size))
    heap.trim()
    for curvature in curvatures.values():
        curvature.finish()
    return statistics, list(curvatures.values())


@torch.enable_grad()
def back_propagate(
    recorded: RecordedBatch,
    task: Task,
    watchers: Mapping[int, Watcher],
    statistics: Mapping[Hashable, InputStats] = {},
    observer: Observer = lambda *_: None,
) -> None:
    """Show `observer` the x and g of each consumer in `statistics`."""
    consumers = defaultdict(list)
    for key, consumer, _ in keyed_consumers(recorded.path):
        if key in statistics:
            consumers[consumer.op].append((statistics[key], recorded.input_of(consumer)))
    tape, hidden, heads = recorded.program.tape, hidden_outputs(recorded), []
    run, anchor = DifferentiableRun(recorded.program, recorded.batch), torch.zeros((), requires_grad=True)
    unreached: dict[tuple[int, int], tuple[InputStats, torch.Tensor]] = {}

    def reached(place: tuple[int, int], stats: InputStats, x: torch.Tensor, gradient: torch.Tensor) -> None:
        unreached.pop(place, None)
        observer(stats, x, gradient)

    for index, op in enumerate(tape.ops):
        own: dict[int, torch.Tensor] = {}
        moved = []
        for stats, value in consumers[index]:
            x, report = own.get(value, run[value]), partial(reached, place := (index, value), stats)
            if op.name in NORMS:
                weights = Tap.apply(torch.ones_like(x), anchor, report)
                moved.append(moved_by_statistics(run, op, x.detach(), weights - 1))
            else:
                unreached[place] = stats, x.detach()
                own[value] = Tap.apply(x, anchor, report)
        watching = [watchers.get(value) for value in recorded.path.tape.ops[index].outputs]
        if any(watching) and not (source := own.get(op.inputs[0], run[op.inputs[0]])).requires_grad:
            own[op.inputs[0]] = source + anchor
        results = run.step(own)
        if moved:
            run.values[op.outputs[0]] = results[0] = sum(moved, results[0])
        for watcher, result in zip(watching, results, strict=True):
            if watcher and result.requires_grad:
                result.register_hook(watcher(result.detach(), source.detach()))
        heads += [x.clone() for v, x in zip(op.outputs, results, strict=True) if v in hidden]
    noise = torch.Generator(recorded.batch.inputs[0].device).manual_seed(recorded.seed)
    probes = [(x, task.direction(x.detach(), noise)) for x in heads if x.numel()]
    probes += task.probes(run.output(), noise)
    if probes := [probe for probe in probes if probe[0].requires_grad]:
        run.backward(probes, anchor)
    while unreached:  # the output does not depend on them, yet they are to be compensated
        stats, x = unreached.popitem()[1]
        observer(stats, x, torch.zeros_like(x))
