"""Where a pruned classifier parts from the original: the classes, and a few of the images."""

from typing import Any

import numpy as np
import torch
from scipy.special import bdtr

from secateur.data import Samples
from secateur.tasks import pictures
from secateur.tasks.classification.predictions import Predictions

_CLASSES = 8
_SIGNIFICANCE = 0.05
_IMAGES = 8
_THUMBNAIL = 128


def class_name(names: list[str] | None, index: int) -> str:
    return names[index] if names and index < len(names) else str(index)


def classes_that_lost(
    before: Predictions, after: Predictions, names: list[str] | None
) -> list[dict[str, Any]]:
    """Those whose loss is not luck, by a sign test with Bonferroni's correction. The most lost first."""
    assert before.labels is not None
    counts, was, lost, gained = (
        np.bincount(before.labels, weights.double()).astype(int)
        for weights in (
            torch.ones(len(before)),
            before.correct,
            before.correct & ~after.correct,
            after.correct & ~before.correct,
        )
    )
    is_real = bdtr(gained, lost + gained, 0.5) * np.count_nonzero(counts) < _SIGNIFICANCE
    return [
        {
            "name": class_name(names, label),
            "samples": int(counts[label]),
            "before": float(100 * was[label] / counts[label]),
            "after": float(100 * (was + gained - lost)[label] / counts[label]),
        }
        for label in (gained - lost).argsort(kind="stable").tolist()
        if is_real[label]
    ][:_CLASSES]


def changed_images(
    samples: Samples, before: Predictions, after: Predictions, names: list[str] | None, thumbnails: bool
) -> list[dict[str, Any]]:
    """Spread evenly over the changes, to be typical. A file's name is as private as its pixels."""
    if len(samples) != len(before):  # whole batches, which rows do not index
        return []
    changed = (before.classes != after.classes).nonzero().flatten().tolist()
    return [
        {
            "name": f"sample {samples.indices[row]}",
            "picture": None,
            **(_pictured(samples, row) if thumbnails else {}),
            "label": None if before.labels is None else class_name(names, int(before.labels[row])),
            "before": class_name(names, int(before.classes[row])),
            "after": class_name(names, int(after.classes[row])),
        }
        for row in changed[:: max(1, len(changed) // _IMAGES)][:_IMAGES]
    ]


def _pictured(samples: Samples, row: int) -> dict[str, str]:
    name, image = pictures.of_sample(samples, row)
    return {} if image is None else {"name": name, "picture": pictures.embedded(image, _THUMBNAIL)}
