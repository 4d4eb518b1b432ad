"""How far a pruned network is from the original, in its outputs and its last feature map."""

import copy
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
from secateur.train.running import Placement, evaluating

_TEMPERATURE = 4.0
_ERROR_WEIGHT = 5.0


class Distillation:
    """The teacher is the student before pruning, so their modules have the same names.

    Where pruning has narrowed the last feature map, each network's own classifier is applied at every
    position of it. The class maps that result have the same width in both.
    """

    def __init__(self, teacher: nn.Module, student: nn.Module, example: Batch) -> None:
        placement = Placement.of(student)
        self.teacher = copy.deepcopy(teacher).to(placement.device, placement.dtype).eval()
        output, self.last_map, self.classifier = _survey(self.teacher, example)
        if isinstance(output, list) and any(isinstance(item, Mapping) for item in output):
            raise SecateurError("cannot distil a model that returns a list of detections for each image")
        if _survey(student, example)[1] != self.last_map:
            self.last_map = None

    def __call__(self, student: nn.Module, batch: Batch) -> tuple[Any, torch.Tensor]:
        """The student's output, and its loss."""
        with torch.no_grad(), self._tapped(self.teacher) as wanted_maps:
            wanted = batch.run(self.teacher)
        with self._tapped(student) as maps:
            output = batch.run(student)
        pairs = _paired(output, wanted)
        if maps and wanted_maps:
            pairs += self._comparable(student, maps[-1], wanted_maps[-1])
        if not pairs:
            raise SecateurError("cannot distil: the model and its teacher have no output of the same shape")
        loss = _ERROR_WEIGHT * torch.stack([_relative_error(*pair) for pair in pairs]).sum()
        scores, wanted_scores = scores_in(output), scores_in(wanted)
        if scores is not None and wanted_scores is not None and scores.shape == wanted_scores.shape:
            loss = loss + _divergence(scores, wanted_scores)
        return output, loss

    @contextmanager
    def _tapped(self, model: nn.Module) -> Iterator[list[torch.Tensor]]:
        maps: list[torch.Tensor] = []
        with ExitStack() as hooks:
            if self.last_map is not None:
                module = model.get_submodule(self.last_map)
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: maps.append(output)))
            yield maps

    def _comparable(
        self, student: nn.Module, features: torch.Tensor, wanted: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if features.shape == wanted.shape:
            return [(features, wanted)]
        if self.classifier is None:
            return []
        weight, wanted_weight = (
            m.get_parameter(f"{self.classifier}.weight") for m in (student, self.teacher)
        )
        if (weight.shape[1], wanted_weight.shape[1]) != (features.shape[1], wanted.shape[1]):
            return []
        head, wanted_head = _centred(weight, 0), _centred(wanted_weight.detach(), 0)
        return [(features.movedim(1, -1) @ head.T, wanted.movedim(1, -1) @ wanted_head.T)]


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


def _survey(model: nn.Module, example: Batch) -> tuple[Any, str | None, str | None]:
    """The output, the last module to give a feature map, and the linear layer after it, if only one."""
    last_map: str | None = None
    linears: list[str] = []

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        nonlocal last_map
        if isinstance(output, torch.Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1:
            last_map = name
            linears.clear()
        elif isinstance(module, nn.Linear):
            linears.append(name)

    with evaluating(model), ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        output = example.run(model)
    return output, last_map or None, linears[0] if len(linears) == 1 else None


def _paired(output: Any, wanted: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Float outputs of equal shape, in order. That passes over auxiliary heads and narrowed features."""
    unpaired = [x for x in tensors_in(output) if x.is_floating_point() and x.numel()]
    pairs = []
    for target in filter(torch.is_floating_point, tensors_in(wanted)):
        if (place := next((i for i, x in enumerate(unpaired) if x.shape == target.shape), None)) is not None:
            pairs.append((unpaired.pop(place), target))
    return [(_centred(x, 1), _centred(y, 1)) if x.ndim == 2 else (x, y) for x, y in pairs]


def _centred(scores: torch.Tensor, dim: int) -> torch.Tensor:
    """A shift of all class scores changes no prediction, yet it can be most of their variance."""
    return (
        scores - COMMON_SHARE * scores.mean(dim, keepdim=True)
        if scores.shape[dim] >= LEAST_CLASSES
        else scores
    )


def _relative_error(value: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    wanted = wanted.float()
    # The second term keeps an almost constant output from swamping the rest.
    spread = wanted.var(correction=0) + 1e-2 * wanted.mean().square() + 1e-8
    return F.mse_loss(value.float(), wanted) / spread


def _divergence(scores: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    softened, wanted = ((x.float() / _TEMPERATURE).log_softmax(1) for x in (scores, wanted))
    return _TEMPERATURE**2 * F.kl_div(softened, wanted, reduction="batchmean", log_target=True)
