"""What a model's outputs mean: its metric, its loss, and the distance between two outputs."""

from secateur.tasks.base import Evaluation, Loss, Showing, Task
from secateur.tasks.classification.task import Classification
from secateur.tasks.inference import infer_task
