"""Reading class scores and class labels."""

from typing import Any

import torch
import torch.nn.functional as F

from secateur.data import scores_in
from secateur.errors import SecateurError


def class_scores(output: Any) -> torch.Tensor | None:
    """A classifier's scores in float32. A lone logit becomes the scores of classes 0 and 1."""
    scores = scores_in(output)
    if scores is None:
        return None
    return F.pad(scores.float(), (1, 0)) if scores.shape[1] == 1 else scores.float()


def class_labels(target: Any) -> torch.Tensor | None:
    """One class index for each sample, if that is what `target` holds."""
    if not isinstance(target, torch.Tensor) or target.is_floating_point():
        return None
    return target.flatten().long() if target.shape[1:] in ((), (1,)) else None


def check_range(labels: torch.Tensor, classes: int) -> None:
    if len(strays := labels[(labels < 0) | (labels >= classes)]):
        raise SecateurError(f"the data has the label {int(strays[0])}, but the model has {classes} classes")
