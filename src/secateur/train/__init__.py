"""The one training loop, and the evaluation, that all pruning methods share."""

from secateur.train.checkpoints import Checkpoints
from secateur.train.evaluation import Predictions, evaluate, paired_error, predict, predict_together
from secateur.train.history import History
from secateur.train.loop import fit
from secateur.train.settings import Training
from secateur.train.teacher import Teacher

__all__ = [
    "Checkpoints",
    "History",
    "Predictions",
    "Teacher",
    "Training",
    "evaluate",
    "fit",
    "paired_error",
    "predict",
    "predict_together",
]
