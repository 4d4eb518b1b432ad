"""How far a pruned model's outputs are from the original's."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, tensors_in
from secateur.graph import Placement, Program, Run, Tape, evaluating
from secateur.graph.record import record
from secateur.precision import without_tf32
from secateur.progress import track

MOST_COMPARED = 32


def paired(output: Any, wanted: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Float outputs of equal shape, in order. That passes over auxiliary heads and narrowed features."""
    unpaired = [x for x in tensors_in(output) if x.is_floating_point() and x.numel()]
    pairs = []
    for target in filter(torch.is_floating_point, tensors_in(wanted)):
        if (place := next((i for i, x in enumerate(unpaired) if x.shape == target.shape), None)) is not None:
            pairs.append((unpaired.pop(place), target))
    return pairs


def relative_error(value: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    # A little of the mean stays in, to keep an almost constant output from swamping the rest.
    return _mean_square(value - wanted) / (_mean_square(wanted - 0.9 * wanted.mean()) + 1e-8)


def _mean_square(values: torch.Tensor) -> torch.Tensor:
    """In bfloat16, several times as quick as `mse_loss` or `square`."""
    return (values * values).sum().float() / values.numel()


def output_error(original: nn.Module, model: nn.Module, samples: Samples) -> dict[str, float] | None:
    """The norm of the outputs' change over their norm, in percent, averaged over the output tensors."""
    errors, count = [], 0
    placement = Placement.of(original)
    is_dynamic = record(original, placement(samples.example())).dynamic
    with evaluating(original), evaluating(model), without_tf32():
        for batch in track(samples.batches(2), "Comparing outputs", len(samples.spans(2))):
            pairs, count = _outputs(original, model, placement(batch), is_dynamic), count + batch.size
            errors += [
                float((got - want).norm() / want.norm())
                for want, got in pairs
                if want.is_floating_point() and want.shape == got.shape and want.any()
            ]
    errors = [error for share in distributed.gathered(errors) for error in share if math.isfinite(error)]
    count = sum(distributed.gathered(count))
    return {"after": 100 * fmean(errors), "samples": count} if errors else None


def _outputs(
    original: nn.Module, model: nn.Module, batch: Batch, is_dynamic: bool
) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """A detector is made to pick the original's boxes, so that the two outputs line up."""
    if not is_dynamic:
        wanted, got = (tensors_in(batch.map_inputs(torch.clone).run(m)) for m in (original, model))
    else:
        script = record(original, batch)
        wanted, got = _replayed(script, batch), _replayed(record(model, batch, script=script), batch)
    return zip(wanted, got, strict=False)


def _replayed(tape: Tape, batch: Batch) -> list[torch.Tensor]:
    if tape.failure:
        return []
    with torch.inference_mode():
        run = Run(Program(tape), batch)
        run.until(None)
    return [run[value] for value in tape.outputs]
