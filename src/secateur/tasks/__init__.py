"""What a model's outputs mean: its metric, its loss, and the distance between two outputs."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from secateur.data import Batch
from secateur.errors import SecateurError
from secateur.graph import try_out
from secateur.tasks.base import Evaluation, Loss, Showing, Task
from secateur.tasks.classification.task import Classification
from secateur.tasks.detection.task import Detection
from secateur.tasks.embedding import Embedding, has_timm_head
from secateur.tasks.restoration import Restoration
from secateur.tasks.segmentation import Segmentation

TASKS: tuple[type[Task], ...] = (Detection, Segmentation, Restoration, Embedding, Classification, Task)
"""The first that suits is taken."""


def infer_task(model: nn.Module, examples: Mapping[str, Batch], known: str | None = None) -> Task:
    """`examples` has a batch of each split, by name. The model must run on all of them."""
    output, *_ = (try_out(model, example, name) for name, example in examples.items())
    example = next(iter(examples.values()))
    targets = [example.target for example in examples.values() if example.target is not None]
    # Plain detection does not say how to decode, and a model may have been given a head since.
    if known and known != Detection.name and not (known == Embedding.name and has_timm_head(model)):
        return task_named(known)
    return task_suiting(model, output, example, targets)


def task_suiting(model: Any, output: Any, example: Batch, targets: list[Any]) -> Task:
    return next(task for task in TASKS if task.suits(model, output, example, targets))()


def task_named(spelling: str) -> Task:
    """The inverse of `spelt`."""
    (name, _, decoder), tasks = spelling.partition(":"), {task.name: task for task in TASKS if task.name}
    if name not in tasks or (decoder and name != Detection.name):
        raise SecateurError(f"the task must be one of {', '.join(tasks)}, not {spelling!r:.60}")
    return Detection(decoder) if decoder else tasks[name]()


def spelt(task: Task) -> str | None:
    """What a saved model needs to be scored again. A function of the user's cannot be saved."""
    if isinstance(task, Detection) and isinstance(task.decode, str):
        return f"{task.name}:{task.decode}"
    return None if isinstance(task, Classification) else task.name
