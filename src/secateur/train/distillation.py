"""The distillation loss: the task's distance between the outputs, plus that between some feature maps.

    loss = task(student, teacher) + w Σ ‖student's map − teacher's kept channels‖² / ‖teacher's‖²

The maps are the hints of Romero et al. (2015). They need no adapter, since each channel has an original.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from secateur import distributed
from secateur.data import Batch, Samples, scores_in
from secateur.errors import SecateurError
from secateur.graph import Placement, copy_of, evaluating, set_mode
from secateur.tasks import Task
from secateur.tasks.base import ERROR_WEIGHT
from secateur.tasks.outputs import paired, relative_error
from secateur.train.teacher import Teacher

_EARLIER_MAP_WEIGHT = 0.3


class Distillation:
    """The teacher is the student before pruning, so their modules have the same names.

    The scores of `few` images are soon overfitted. So a linear head then stays as it is, and the rest is held
    to the maps alone.
    """

    def __init__(self, teacher: Teacher, task: Task, student: nn.Module, example: Batch, few: bool) -> None:
        placement = Placement.of(student)
        self.teacher, self.task = teacher, task
        self.model = set_mode(copy_of(teacher.model).to(placement.device, placement.dtype), training=False)
        with evaluating(self.model):
            output = example.run(self.model)
        is_listed = isinstance(output, list) and any(isinstance(item, Mapping) for item in output)
        if is_listed and not task.takes_targets:
            raise SecateurError("cannot distil a model that gives a list of results and takes no `targets`")
        maps = teacher.maps if task.wants_hints(output) else {}
        self.names = [name for name, _ in student.named_modules() if name in maps]
        self.maps_suffice = few and teacher.has_linear_head and scores_in(output) is not None

    def __call__(self, student: nn.Module, batch: Batch) -> tuple[Any, torch.Tensor]:
        """The student's output, and its loss."""
        with torch.no_grad(), self._tapped(self.model) as whole_maps:
            wanted = batch.run(self.model)
        with self._tapped(student) as maps:
            output = self.task.call(student, batch, wanted)
        wanted_maps = {name: self.teacher.as_cut(name, x) for name, x in whole_maps.items() if name in maps}
        errors = [
            relative_error(maps[name], x) for name, x in wanted_maps.items() if maps[name].shape == x.shape
        ]
        if self.maps_suffice and any(error.requires_grad for error in errors):
            return output, ERROR_WEIGHT * torch.stack(errors).sum()
        errors[:-1] = [_EARLIER_MAP_WEIGHT * error for error in errors[:-1]]
        if not (errors or self.task.takes_targets or paired(output, wanted)):
            raise SecateurError("cannot distil: the model and its teacher have no output of the same shape")
        return output, torch.as_tensor(
            ERROR_WEIGHT * sum(errors) + self.task.distillation_loss(output, wanted)
        )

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


def distance(task: Task, model: nn.Module, teacher: nn.Module, samples: Samples) -> float:
    """How far the model's outputs are from the teacher's, summed over the samples."""
    placement = Placement.of(model)
    total = torch.zeros((), device=placement.device)
    with evaluating(model), evaluating(teacher):
        for batch in map(placement, samples.batches(placement.pass_size(samples.example(1)))):
            total += batch.size * sum(task.distance(batch.run(model), batch.run(teacher)))
    return float(distributed.total(total))
