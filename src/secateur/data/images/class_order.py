"""What a model's own predictions say about which of its outputs each class is."""

import numpy as np
from scipy.optimize import linear_sum_assignment

PROBED = 512
UNKNOWN = -1

_LEAST_SKILL = 1 / 3  # of the way from chance to no mistakes
_STANDARD_ERRORS = 3


def is_borne_out(rows: np.ndarray, labels: np.ndarray, predicted: np.ndarray, outputs: int) -> bool:
    """Whether the model knows class `c` as output `rows[c]`, far better than by chance."""
    hits = (rows[labels] == predicted)[rows[labels] != UNKNOWN]
    return len(hits) > 0 and hits.mean() >= 1 / outputs + _LEAST_SKILL * (1 - 1 / outputs)


def better_order(rows: np.ndarray, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray | None:
    """Another output for each class, if that clearly beats `rows` on the classes that have one.

    An order is fitted on one half of the samples and tried on the other, by McNemar's test.
    """
    refitted = np.empty_like(labels)
    for fit, trial in ((np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])):
        refitted[trial] = _best_order(rows, labels[fit], predicted[fit])[labels[trial]]
    gains = ((refitted == predicted).astype(int) - (rows[labels] == predicted))[rows[labels] != UNKNOWN]
    is_clear = gains.sum() > _STANDARD_ERRORS * np.sqrt(np.abs(gains).sum())
    return _best_order(rows, labels, predicted) if is_clear else None


def _best_order(rows: np.ndarray, labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    outputs = np.setdiff1d(np.union1d(predicted, rows[classes]), UNKNOWN)
    votes = 0.5 * (rows[classes, None] == outputs)  # a tie changes nothing
    np.add.at(votes, (classes.searchsorted(labels), outputs.searchsorted(predicted)), 1)
    placed, places = linear_sum_assignment(votes, maximize=True)
    order = rows.copy()
    order[classes] = UNKNOWN
    order[classes[placed]] = outputs[places]
    return order
