"""COCO's mean average precision, over overlaps of 0.5 to 0.95, by its own implementation."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from secateur.tasks.detection.boxes import Boxes


class AveragePrecision:
    """Matches once, and can then give the figure for any of the images."""

    def __init__(self, images: Sequence[tuple[Boxes, Boxes]]) -> None:
        """Each has its detections and its labels."""
        from pycocotools.cocoeval import COCOeval

        with redirect_stdout(io.StringIO()):
            found, truth = (
                _dataset(side, is_truth=bool(n)) for n, side in enumerate(zip(*images, strict=True))
            )
            self._coco = COCOeval(truth, found, "bbox")
            self._coco.params.areaRng, self._coco.params.maxDets = [[0, math.inf]], [100]
            self._coco.evaluate()
        self._matches = self._coco.evalImgs

    def __call__(self, counted: np.ndarray) -> float:
        """In percent, or NaN if these images have no objects."""
        if not self._matches:
            return math.nan
        self._coco.evalImgs = [x if x and counted[x["image_id"]] else None for x in self._matches]
        with redirect_stdout(io.StringIO()):
            self._coco.accumulate()
        precision = self._coco.eval["precision"]
        return 100 * float(precision[precision >= 0].mean()) if precision.max() >= 0 else math.nan


def _dataset(images: Sequence[Boxes], is_truth: bool) -> Any:
    from pycocotools.coco import COCO

    rows = [
        {
            "image_id": image,
            "category_id": label,
            "bbox": [left, top, right - left, bottom - top],
            "area": abs((right - left) * (bottom - top)),
            "score": score,
            "iscrowd": int(is_truth and not score),
        }
        for image, boxes in enumerate(images)
        for (left, top, right, bottom), score, label in zip(*(x.tolist() for x in boxes), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in {row["category_id"] for row in rows}],
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    return coco
