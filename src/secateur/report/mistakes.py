"""Where a pruned classifier parts from the original: the classes, and a few of the images."""

import base64
import io
from typing import Any

import torch
from PIL import Image

from secateur.data import Samples
from secateur.images import ImageDataset
from secateur.train import Predictions

_CLASSES = 8
_IMAGES = 8
_THUMBNAIL = (128, 128)


def class_name(names: list[str] | None, index: int) -> str:
    return names[index] if names and index < len(names) else str(index)


def classes_that_lost(
    before: Predictions, after: Predictions, names: list[str] | None
) -> list[dict[str, Any]]:
    """Ranked by the number of images lost, because a share exaggerates a class that has few."""
    assert before.labels is not None
    counts, was, now = (
        torch.bincount(before.labels, weights.double())
        for weights in (torch.ones(len(before)), before.correct, after.correct)
    )
    return [
        {
            "name": class_name(names, label),
            "samples": int(counts[label]),
            "before": float(100 * was[label] / counts[label]),
            "after": float(100 * now[label] / counts[label]),
        }
        for label in (now - was).argsort(stable=True)[:_CLASSES].tolist()
        if now[label] < was[label]
    ]


def changed_images(
    samples: Samples, before: Predictions, after: Predictions, names: list[str] | None
) -> list[dict[str, Any]]:
    """Spread evenly over the changes, so that they are typical ones."""
    if samples.largest_batch == 1 and samples.dataset is None:  # whole batches, which rows do not index
        return []
    changed = (before.classes != after.classes).nonzero().flatten().tolist()
    return [
        {
            **_pictured(samples, row),
            "label": None if before.labels is None else class_name(names, int(before.labels[row])),
            "before": class_name(names, int(before.classes[row])),
            "after": class_name(names, int(after.classes[row])),
        }
        for row in changed[:: max(1, len(changed) // _IMAGES)][:_IMAGES]
    ]


def _pictured(samples: Samples, row: int) -> dict[str, str | None]:
    index = int(samples.indices[row])
    if isinstance(dataset := samples.dataset, ImageDataset):
        return {"name": dataset.images.name(index), "picture": _thumbnail(dataset.pixels([index])[0])}
    values = samples.fetch([row]).inputs[0][0].float().cpu()
    if values.ndim != 3 or len(values) not in (1, 3):
        return {"name": f"sample {index}", "picture": None}
    stretched = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
    return {"name": f"sample {index}", "picture": _thumbnail((255 * stretched).byte())}


def _thumbnail(pixels: torch.Tensor) -> str:
    image, file = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy()), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "WEBP", quality=90)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
