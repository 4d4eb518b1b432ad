"""How far a pruned network is from the original, in its outputs and its feature maps."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, scores_in, tensors_in
from secateur.engine.statistics import COMMON_SHARE, LEAST_CLASSES
from secateur.errors import SecateurError
from secateur.graph.modes import set_mode
from secateur.graph.surgery import copy_of
from secateur.train.running import Placement, evaluating
from secateur.train.teacher import Teacher

_TEMPERATURE = 4.0
_ERROR_WEIGHT = 5.0
_EARLIER_MAP_WEIGHT = 0.3


class Distillation:
    """The teacher is the student before pruning, so their modules have the same names.

    The scores of `few` images are soon overfitted. So a linear head then stays as it is, and the rest is held
    to the maps alone.
    """

    def __init__(self, teacher: Teacher, student: nn.Module, example: Batch, few: bool) -> None:
        placement = Placement.of(student)
        self.teacher = teacher
        self.model = set_mode(copy_of(teacher.model).to(placement.device, placement.dtype), training=False)
        with evaluating(self.model):
            output = example.run(self.model)
        if isinstance(output, list) and any(isinstance(item, Mapping) for item in output):
            raise SecateurError("cannot distil a model that returns a list of detections for each image")
        maps = {} if scores_in(output) is None else teacher.maps  # a dense output says enough by itself
        self.names = [name for name, _ in student.named_modules() if name in maps]
        self.maps_suffice = few and teacher.has_linear_head

    def __call__(self, student: nn.Module, batch: Batch) -> tuple[Any, torch.Tensor]:
        """The student's output, and its loss."""
        with torch.no_grad(), self._tapped(self.model) as whole_maps:
            wanted = batch.run(self.model)
        with self._tapped(student) as maps:
            output = batch.run(student)
        wanted_maps = {name: self.teacher.as_cut(name, x) for name, x in whole_maps.items() if name in maps}
        errors = [
            _relative_error(maps[name], x) for name, x in wanted_maps.items() if maps[name].shape == x.shape
        ]
        if self.maps_suffice and any(error.requires_grad for error in errors):
            return output, _ERROR_WEIGHT * torch.stack(errors).sum()
        errors[:-1] = [_EARLIER_MAP_WEIGHT * error for error in errors[:-1]]
        errors += [_relative_error(*pair) for pair in _paired(output, wanted)]
        if not errors:
            raise SecateurError("cannot distil: the model and its teacher have no output of the same shape")
        loss = _ERROR_WEIGHT * torch.stack(errors).sum()
        scores, wanted_scores = scores_in(output), scores_in(wanted)
        if scores is not None and wanted_scores is not None and scores.shape == wanted_scores.shape:
            loss = loss + _divergence(scores, wanted_scores)
        return output, loss

    @contextmanager
    def _tapped(self, model: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
        maps: dict[str, torch.Tensor] = {}

        def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
            if isinstance(output, torch.Tensor):
                maps[name] = output

        with ExitStack() as hooks:
            for name in self.names:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(keep, name)))
            yield maps


def distance(model: nn.Module, teacher: nn.Module, samples: Samples) -> float:
    """How far the model's outputs are from the teacher's, summed over the samples."""
    placement = Placement.of(model)
    total = torch.zeros((), device=placement.device)
    with evaluating(model), evaluating(teacher):
        for batch in map(placement, samples.batches(placement.pass_size(samples.example(1)))):
            total += batch.size * sum(
                _relative_error(*x) for x in _paired(batch.run(model), batch.run(teacher))
            )
    return float(distributed.total(total))


def _paired(output: Any, wanted: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Float outputs of equal shape, in order. That passes over auxiliary heads and narrowed features."""
    unpaired = [x for x in tensors_in(output) if x.is_floating_point() and x.numel()]
    pairs = []
    for target in filter(torch.is_floating_point, tensors_in(wanted)):
        if (place := next((i for i, x in enumerate(unpaired) if x.shape == target.shape), None)) is not None:
            pairs.append((unpaired.pop(place), target))
    return [(_centred(x), _centred(y)) if x.ndim == 2 else (x, y) for x, y in pairs]


def _centred(scores: torch.Tensor) -> torch.Tensor:
    """A shift of all class scores changes no prediction, yet it can be most of their variance."""
    return scores - COMMON_SHARE * scores.mean(1, True) if scores.shape[1] >= LEAST_CLASSES else scores


def _relative_error(value: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    # A little of the mean stays in, to keep an almost constant output from swamping the rest.
    return _mean_square(value - wanted) / (_mean_square(wanted - 0.9 * wanted.mean()) + 1e-8)


def _mean_square(values: torch.Tensor) -> torch.Tensor:
    """In bfloat16, several times as quick as `mse_loss` or `square`."""
    return (values * values).sum().float() / values.numel()


def _divergence(scores: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    softened, wanted = ((x.float() / _TEMPERATURE).log_softmax(1) for x in (scores, wanted))
    return _TEMPERATURE**2 * F.kl_div(softened, wanted, reduction="batchmean", log_target=True)
