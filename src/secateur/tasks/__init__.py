"""What a model's outputs mean: its metric, its loss, and the distance between two outputs."""

from collections.abc import Mapping

from torch import nn

from secateur.data import Batch
from secateur.graph import try_out
from secateur.tasks.base import Evaluation, Loss, Showing, Task
from secateur.tasks.classification.task import Classification

TASKS: tuple[type[Task], ...] = (Classification, Task)
"""The first that suits is taken."""


def infer_task(model: nn.Module, examples: Mapping[str, Batch]) -> Task:
    """`examples` has a batch of each split, by name. The model must run on all of them."""
    outputs = [try_out(model, example, name) for name, example in examples.items()]
    targets = [example.target for example in examples.values() if example.target is not None]
    size = next(iter(examples.values())).size
    return next(task for task in TASKS if task.suits(outputs[0], size, targets))()
