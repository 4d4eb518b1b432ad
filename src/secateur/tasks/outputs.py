"""How far a pruned model's outputs are from the original's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, tensors_in
from secateur.graph import Placement, evaluating
from secateur.graph.record import record
from secateur.precision import without_tf32
from secateur.progress import track
from secateur.wording import numbered

MOST_COMPARED = 32


def floats_in(output: Any) -> list[torch.Tensor]:
    distinct = {id(x): x for x in tensors_in(output)}
    return [x for x in distinct.values() if x.is_floating_point() and x.numel()]


def signs_like(values: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
    return torch.empty_like(values).bernoulli_(generator=noise).mul_(2).sub_(1)


def paired(output: Any, wanted: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Float outputs of equal shape, in order. That passes over auxiliary heads and narrowed features."""
    unpaired = floats_in(output)
    pairs = []
    for target in floats_in(wanted):
        if (place := next((i for i, x in enumerate(unpaired) if x.shape == target.shape), None)) is not None:
            pairs.append((unpaired.pop(place), target))
    return pairs


def relative_error(value: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    # A little of the mean stays in, to keep an almost constant output from swamping the rest.
    return _mean_square(value - wanted) / (_mean_square(wanted - 0.9 * wanted.mean()) + 1e-8)


def _mean_square(values: torch.Tensor) -> torch.Tensor:
    """In bfloat16, several times as quick as `mse_loss` or `square`."""
    return (values * values).sum().float() / values.numel()


def output_errors(
    original: nn.Module, models: Sequence[nn.Module], samples: Samples
) -> list[dict[str, Any] | None]:
    """For each model, the norm of each output's change over its norm, in percent, and their mean."""
    found, count, placement = list[tuple[int, str, float]](), 0, Placement.of(original)
    is_dynamic = record(original, placement(samples.example())).dynamic
    with without_tf32():
        for batch in track(samples.batches(2), "Comparing outputs", len(samples.spans(2))):
            wanted, *others = _outputs([original, *models], placement(batch), is_dynamic)
            names, count = _names(wanted), count + batch.size
            for place, output in enumerate(others):
                found += [
                    (place, name, 100 * float((got - want).norm() / want.norm()))
                    for name, want, got in zip(names, tensors_in(wanted), tensors_in(output), strict=False)
                    if want.is_floating_point() and want.shape == got.shape and want.any()
                ]
    errors: list[dict[str, list[float]]] = [defaultdict(list) for _ in models]
    for place, name, error in chain.from_iterable(distributed.gathered(found)):
        if math.isfinite(error):
            errors[place][name].append(error)
    count, means = sum(distributed.gathered(count)), ({k: fmean(v) for k, v in x.items()} for x in errors)
    return [{"after": fmean(x.values()), "outputs": x, "samples": count} if x else None for x in means]


def _names(output: Any) -> list[str]:
    """Of each tensor. A list with a mapping for each sample has the same names over again."""
    if isinstance(output, list) and all(isinstance(item, Mapping) for item in output):
        return [name for item in output for name in _names(item)]
    if isinstance(output, Mapping):
        return [name for key, item in output.items() for name in numbered(str(key), len(tensors_in(item)))]
    return numbered("output", len(tensors_in(output)))


def _outputs(models: list[nn.Module], batch: Batch, is_dynamic: bool) -> Iterator[Any]:
    """A detector is made to pick the first model's boxes, so that the outputs line up."""
    script = None
    for model in models:
        with evaluating(model):
            if not is_dynamic:
                yield batch.map_inputs(torch.clone).run(model)
                continue
            tape = record(model, batch, script=script)
            yield None if tape.failure else tape.returned
            script = script or tape
