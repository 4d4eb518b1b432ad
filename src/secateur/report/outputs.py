"""How far a pruned model's outputs are from the original's."""

import math
from collections.abc import Iterable
from statistics import fmean

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, tensors_in
from secateur.graph.record import record
from secateur.graph.replay import Program, Run
from secateur.graph.tape import Tape
from secateur.methods import Job
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.train.running import Placement, evaluating

MOST_COMPARED = 32


def output_error(job: Job, model: nn.Module, samples: Samples) -> dict[str, float] | None:
    """The norm of the outputs' change over their norm, in percent, averaged over the output tensors."""
    errors, count = [], 0
    placement = Placement.of(job.model)
    with evaluating(job.model), evaluating(model), without_tf32():
        for batch in track(samples.batches(2), "Comparing outputs", len(samples.spans(2))):
            pairs, count = _outputs(job, model, placement(batch)), count + batch.size
            errors += [
                float((got - want).norm() / want.norm())
                for want, got in pairs
                if want.is_floating_point() and want.shape == got.shape and want.any()
            ]
    errors = [error for share in distributed.gathered(errors) for error in share if math.isfinite(error)]
    count = sum(distributed.gathered(count))
    return {"after": 100 * fmean(errors), "samples": count} if errors else None


def _outputs(job: Job, model: nn.Module, batch: Batch) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """A detector is made to pick the original's boxes, so that the two outputs line up."""
    if not job.graph.route.tape.dynamic:
        wanted, got = (tensors_in(batch.map_inputs(torch.clone).run(m)) for m in (job.model, model))
    else:
        script = record(job.model, batch)
        wanted, got = _replayed(script, batch), _replayed(record(model, batch, script=script), batch)
    return zip(wanted, got, strict=False)


def _replayed(tape: Tape, batch: Batch) -> list[torch.Tensor]:
    if tape.failure:
        return []
    with torch.inference_mode():
        run = Run(Program(tape), batch)
        run.until(None)
    return [run[value] for value in tape.outputs]
