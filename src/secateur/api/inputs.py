"""The model, data and callbacks that a user gives, in the form that the stages take."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from secateur.api.setup import Device, Ignored, accelerated, graph_of, opened_up, working_copy
from secateur.data import Splits, as_samples, tensors_in
from secateur.data.images import ImageDataset, open_annotated, open_splits
from secateur.data.images.sources import first_split, for_pruning
from secateur.errors import SecateurError
from secateur.graph import Graph, Placement, copy_of
from secateur.graph.exploring import main_pass
from secateur.methods import Method
from secateur.models import Origin, host_of, recognised
from secateur.randomness import generators_restored, reseed
from secateur.storage import lineage_of
from secateur.tasks import Detection, Loss, Task, infer_task, spelt
from secateur.train import Training


class Inputs:
    def __init__(self, model: nn.Module, device: Device, seed: int, **sources: Any) -> None:
        """`sources` are `data`, and `val` and `test` or None."""
        working, self._model, self._seed = (
            opened_up(working_copy(model, device)),
            host_of(model).network,
            seed,
        )
        reseed(seed)
        given = {name: source for name, source in sources.items() if source is not None or name == "data"}
        given = _with_files_opened(given, lineage_of(model).origin)
        self._samples = {name: as_samples(source, working, name) for name, source in given.items()}
        if (resize := lineage_of(model).resize).size:  # an earlier pruning has made its input smaller
            self._samples = {name: samples.mapped(resize) for name, samples in self._samples.items()}
        working = accelerated(working, self._samples["data"].example(), device)
        self.original = working.cpu() if next(working.parameters()).is_mps else working  # MPS has no float64

    def task(self, task: Task | None, evaluate: Callable[[nn.Module], Any] | None, loss: Loss | None) -> Task:
        """With the user's callbacks, which are called on the device that the model came from."""
        if not isinstance(task, Task | None):
            raise SecateurError(f"task must be an instance of a class in secateur.tasks, not {task!r:.60}")
        examples = {name: samples.example() for name, samples in self._samples.items()}
        main_pass(self.original, Placement.of(self.original).move(examples["data"]))  # its errors name a line
        origin, home = lineage_of(self._model).origin, Placement.of(self._model).device
        inferred = infer_task(self.original, examples, origin.task if origin else None)
        if isinstance(task, Detection) and isinstance(inferred, Detection) and task.decode is None:
            task = inferred
        task = copy.copy(task or inferred)
        task.adapt(
            self.original, next((x for x in examples.values() if x.target is not None), examples["data"])
        )
        task.original = self.original
        task.user_metric = None if evaluate is None else partial(_checked_score, evaluate, home, self._seed)
        task.user_loss = None if loss is None else partial(_loss_at, loss, home)
        return task

    def origin(self, task: Task) -> Origin | None:
        """A model that an earlier call has cut no longer matches any library's."""
        lineage, example = lineage_of(self._model), self._samples["data"].example()
        origin = lineage.origin or (None if lineage.plans else recognised(self.original, example))
        return origin and replace(origin, task=spelt(task))

    def split(
        self, task: Task, methods: Sequence[Method], training: Training, least_val: int, reports: bool
    ) -> Splits:
        """Decisions need `least_val` labelled samples. A call that `reports` keeps some unseen."""
        splits = Splits(
            **self._samples,
            least_val=0 if task.user_metric else max(least_val, *(x.needs_validation for x in methods)),
            needs_labels=task.needs_labels,
            most_spare=task.most_scored if reports else 0,
            trains=training.has_steps or any(method.trains_early for method in methods),
            seed=self._seed,
        )
        if training.has_steps and task.is_guarded(splits.train):
            splits.hold_out_guard()
        return splits

    def trace(self, ignore: Ignored) -> Graph:
        return graph_of(
            self.original, self._samples["data"].shuffled(self._seed).example(), ignore, self._model
        )


def _with_files_opened(sources: dict[str, Any], origin: Origin | None) -> dict[str, Any]:
    """A path stands for its images, if the model says how to read them. `data` may hold every split."""
    if origin is None or origin.preprocessing is None:
        return sources
    opened: dict[str, Any] = {}
    for name, path in sources.items():
        if isinstance(path, str | PathLike):
            splits = (open_annotated if origin.task else open_splits)(Path(path))
            found = (
                for_pruning(splits, path)
                if name == "data"
                else {name: first_split(splits, path, name, "all")}
            )
            for images in found.values():
                images.check()
            opened |= {k: ImageDataset(x, origin.preprocessing, origin.class_names) for k, x in found.items()}
        else:
            opened[name] = path
    return opened


@generators_restored()
def _checked_score(evaluate: Callable, home: torch.device, seed: int, model: nn.Module) -> float:
    reseed(seed)  # every model meets the same draws of a random loader
    score = evaluate(copy_of(model).to(home))  # it may fuse layers, or fill a cache
    if not isinstance(score, SupportsFloat) or not math.isfinite(score):
        raise SecateurError(f"evaluate must return one finite number, not {score!r:.60}")
    return float(score)


def _loss_at(loss: Loss, home: torch.device, output: Any, target: Any) -> torch.Tensor:
    """A loss may hold tensors of its own, such as class weights."""
    if (device := tensors_in(output)[0].device) == home:
        return loss(output, target)
    value = loss(*tree_map_only(torch.Tensor, lambda x: x.to(home), (output, target)))
    return tree_map_only(torch.Tensor, lambda x: x.to(device), value)
