"""Whether labels mean anything to a model."""

import numpy as np
import torch
from scipy.special import bdtrc

from secateur.tasks.classification.predictions import Predictions

PROBED = 256
"""Samples enough to tell."""

_NEAR = 5.0  # points
_LEAST_KAPPA = 0.06
_LUCK = 0.005  # how often labels that are noise may pass
_CONSISTENT = 0.3


def label_fault(found: Predictions, *, decisive: bool = False) -> str | None:
    """Why the unpruned model's accuracy on these labels says nothing about it, if so.

    Labels that are `decisive` must also show a loss: a model that gave one answer to all should score less.
    """
    assert found.labels is not None
    strays = found.labels[(found.labels < 0) | (found.labels >= found.class_count)]
    if len(strays):
        return f"the data has the label {int(strays[0])}, but the model has {found.class_count} classes"
    accuracy, chance = found.accuracy, 100 / found.class_count
    scores = f"the unpruned model scores {accuracy:.1f}%"
    if accuracy <= chance + _NEAR:
        scores += f", near chance ({chance:.1f}%)"
    if is_reordered(found):
        return f"{scores}; it does tell the classes apart, so the labels are in another order"
    if accuracy <= chance + _NEAR:
        return scores
    shares = (
        torch.bincount(x, minlength=found.class_count) / len(found) for x in (found.labels, found.classes)
    )
    blind = 100 * float(torch.dot(*shares))  # Cohen's kappa: the same answers, given in random order
    if decisive and accuracy - blind <= _LEAST_KAPPA * (100 - blind):
        return f"{scores}, near chance for labels in these proportions ({blind:.1f}%)"
    if decisive and bdtrc(int(found.correct.sum()) - 1, len(found), chance / 100) > _LUCK:
        return f"{scores}, which on {len(found)} samples may be chance ({chance:.1f}%)"
    return None


def is_reordered(found: Predictions) -> bool:
    """The model sorts the samples as the labels do, but mostly under other numbers."""
    assert found.labels is not None
    kinds = len(found.labels.unique())
    if found.accuracy > 60 or not 2 <= kinds <= len(found) / 3:
        return False
    from sklearn.metrics import adjusted_rand_score  # slow to load

    # With labels in the right order, this is about the square of the accuracy.
    consistency = adjusted_rand_score(np.asarray(found.labels), np.asarray(found.classes))
    return consistency > max(_CONSISTENT, found.accuracy / 100 + 0.15)
