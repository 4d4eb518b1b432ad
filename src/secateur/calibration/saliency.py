"""Where in a layer's output an error matters: the size of the gradient at each position.

A detector's output rests on a few positions. A refit that weighs all alike fits the background, and shrinks
each object's scores towards it.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from secateur.calibration.batches import RecordedBatch
from secateur.calibration.curvature import back_propagate
from secateur.graph import Layer
from secateur.tasks import Task

_FLOOR = 0.3
"""Of the mean. The background must stay background."""


def position_odds(recorded: RecordedBatch, task: Task, layers: Iterable[Layer]) -> dict[int, torch.Tensor]:
    """By each layer's operator."""
    odds: dict[int, torch.Tensor] = {}

    def keep(layer: Layer, gradient: torch.Tensor) -> None:
        size = gradient.square().sum(layer.dim).sqrt().flatten()  # its square would leave too few rows
        odds[layer.op] = ((size / size.mean()).nan_to_num(0) + _FLOOR).bfloat16()

    def watch(layer: Layer, *_: torch.Tensor) -> Callable[[torch.Tensor], None]:
        return partial(keep, layer)

    back_propagate(
        recorded, task, {recorded.path.tape.ops[x.op].outputs[0]: partial(watch, x) for x in layers}
    )
    return odds
