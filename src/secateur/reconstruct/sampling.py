"""Gather one layer's least-squares problem from paused runs of the original and the cut model."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch

from secateur import distributed
from secateur.calibration import EngineConfig, heap
from secateur.calibration.patches import Patches
from secateur.graph import Op, Run
from secateur.reconstruct.fusion import FusedLayer
from secateur.reconstruct.regression import RegressionData

_OUTPUT_TABLES = 8
"""The regression's working copies of the layer's output."""
_PROBE = 1024
"""A product large enough that the slope is not lost in the rounding of a shortcut."""


Aim = Callable[[torch.Tensor], torch.Tensor]
"""From rows of the original layer's result, to what the cut layer's activation function should give."""


@dataclass
class PausedPair:
    """One batch in both models."""

    teacher: Run
    student: Run
    samples: int
    held_out: bool
    odds: dict[int, torch.Tensor]
    """Of each position, for the layers whose rows are not drawn evenly."""


def rows_at(
    fused: FusedLayer,
    pairs: list[PausedPair],
    weight: torch.Tensor,
    aim: Aim,
    groups: int,
    config: EngineConfig,
) -> RegressionData | None:
    """The pairs are paused before the fused layer, and the teachers end up past it."""
    pairs = sorted(pairs, key=lambda pair: pair.held_out)
    ops = [pair.student.program.tape.ops[fused.layer.op] for pair in pairs]
    samplers = _samplers(pairs, ops, [x.odds.get(fused.layer.op) for x in pairs], weight, groups, config)
    counts = [len(patches.positions) for patches in samplers]
    fitted = sum(count for pair, count in zip(pairs, counts, strict=True) if not pair.held_out)
    if not min(sum(distributed.gathered(count)) for count in (fitted, sum(counts) - fitted)):
        return None

    x = weight.new_empty(sum(counts), prod(weight.shape[2:]), weight.shape[1] * groups)
    if x.nbytes > config.cheap_table_bytes:
        heap.trim()
    target, base = (weight.new_empty(sum(counts), len(weight)) for _ in range(2))
    slope, start = weight.new_zeros(1, len(weight)), 0
    for pair, op, patches, count in zip(pairs, ops, samplers, counts, strict=True):
        own, start = slice(start, start + count), start + count
        patches.inputs(pair.student[op.inputs[0]], x[own])
        for _ in fused.ops:
            (result,) = pair.teacher.step()
        target[own] = aim(patches.outputs(result, fused.dim))
        base[own] = _tail(pair.student, fused, op, patches, 0)
        if count and not own.start:
            slope = (_tail(pair.student, fused, op, patches, _PROBE)[:1] - base[:1]) / _PROBE
    slope = distributed.total(slope) / sum(distributed.gathered(start > 0))

    def by_group(table: torch.Tensor) -> torch.Tensor:
        return table.unflatten(-1, (groups, -1)).movedim(-2, 0).flatten(2).contiguous()

    return RegressionData(by_group(x), by_group(target), by_group(base), by_group(slope), fitted)


def _samplers(
    pairs: list[PausedPair],
    ops: list[Op],
    odds: list[torch.Tensor | None],
    weight: torch.Tensor,
    groups: int,
    config: EngineConfig,
) -> list[Patches]:
    unknowns = prod(weight.shape[1:])
    row_bytes = 4 * (unknowns * groups + _OUTPUT_TABLES * len(weight))
    least = config.least_rows if groups == 1 else config.least_grouped_rows
    affordable = min(config.plenty_of_rows, config.cheap_table_bytes // row_bytes) * (groups == 1)
    wanted = min(
        max(least, affordable, config.rows_per_unknown * unknowns), config.largest_table_bytes // row_bytes
    )
    runs = [(pair.student, op) for pair, op in zip(pairs, ops, strict=True)]
    outputs = sum(prod(run.program.tape.values[op.outputs[0]].shape) for run, op in runs)
    share = wanted * len(weight) / max(1, sum(distributed.gathered(outputs)))
    samplers, even = [], dict[torch.Size, Patches]()
    for (run, op), own in zip(runs, odds, strict=True):
        x, kernel = run[op.inputs[0]], tuple(weight.shape[2:])
        if own is None and x.shape not in even:
            even[x.shape] = Patches(op, x, kernel, share)
        samplers.append(even[x.shape] if own is None else Patches(op, x, kernel, share, own))
    return samplers


def _tail(run: Run, fused: FusedLayer, op: Op, patches: Patches, product: float) -> torch.Tensor:
    """The fused layer's result at the chosen positions, if the layer's weights gave `product` everywhere."""
    weight = run[op["weight"]]
    level = weight.new_full((len(weight),), product) + (0 if op["bias"] is None else run[op["bias"]])
    value = op.outputs[0]
    result = level.expand(*patches.output_shape, -1).contiguous().movedim(-1, fused.layer.dim)
    for index in fused.tail:
        step = run.program.tape.ops[index]
        instead = {value: result}
        if step.func._schema.is_mutable and step.inputs[0] != value:
            instead[step.inputs[0]] = run[step.inputs[0]].clone()
        value, (result,) = step.outputs[0], run.evaluate(step, instead)
    return patches.outputs(result, fused.dim)
