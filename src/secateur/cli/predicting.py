"""`secateur predict`."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from secateur import storage
from secateur.cli import flags
from secateur.cli.loading import LoadedModel, load_model
from secateur.cli.session import Answer
from secateur.cli.splits import samples_of
from secateur.data import Batch
from secateur.data.images import ImageSet, open_files
from secateur.errors import SecateurError
from secateur.progress import track
from secateur.report.table import Table
from secateur.report.tables import cell, label
from secateur.tasks import Detection, Restoration, Segmentation, pictures
from secateur.tasks.classification import predictions
from secateur.tasks.classification.mistakes import class_name
from secateur.tasks.predictive import Predictive
from secateur.tasks.segmentation import mask_of

Findings = list[dict[str, Any]]


def predict(model: flags.Model, images: list[Path], top: int, output: flags.Pictures) -> Answer:
    files, loaded = open_files(images), load_model(model)
    if not loaded.task.name:
        raise SecateurError(
            f"{loaded.name}: is not a classifier, and its outputs do not show its task; give --task"
        )
    if output.out is not None:
        if not isinstance(loaded.task, Detection | Segmentation | Restoration):
            raise SecateurError(
                f"--out is for boxes, masks and images, which {loaded.task.name} does not give"
            )
        storage.check_writable(output.out, output.force)
    elif isinstance(loaded.task, Restoration):
        raise SecateurError("the model gives images; name a folder for them with --out")
    dataset = loaded.dataset(files, cached=False)
    files.check()
    if isinstance(loaded.task, Predictive):
        found = _dense(loaded, loaded.task, files, output)
    else:
        found = _classified(loaded, predictions.predict(loaded.model, samples_of(dataset), top=top))
    keys = [key for key in next((own[0] for own in found if own), {}) if key != "index"]
    rows = [
        ["" if place else files.name(row), *(_shown(key, finding.get(key)) for key in keys)]
        for row, own in enumerate(found)
        for place, finding in enumerate(own or [{}])
    ]
    report = [{"image": files.name(row), "predictions": own} for row, own in enumerate(found)]
    return Answer(report, [Table(model.name, ["Image", *map(label, keys)], rows)])


def _shown(key: str, value: Any) -> str:
    if value is not None and key in ("probability", "share"):
        return f"{value:.1%}"
    return f"{len(value)} numbers, which --json gives" if key == "embedding" else cell(value)


def _named(loaded: LoadedModel, index: int) -> dict[str, Any]:
    return {"class": class_name(loaded.class_names, index), "index": index}


def _classified(loaded: LoadedModel, found: predictions.Predictions) -> list[Findings]:
    ranked = zip(found.top_classes.tolist(), found.top_probabilities.tolist(), strict=True)
    return [[_named(loaded, i) | {"probability": p} for i, p in zip(*own, strict=True)] for own in ranked]


def _dense(loaded: LoadedModel, task: Predictive, files: ImageSet, output: flags.Pictures) -> list[Findings]:
    found, written, stems = [], dict[str, str | bytes](), Counter[str]()
    for row, image in track(files.stream(range(len(files))), "Predicting", len(files)):
        findings, picture = _of_image(loaded, task, image)
        if output.out is not None and picture is not None:
            stems[(stem := Path(files.name(row)).stem).casefold()] += 1
            name = f"{stem}.png" if (count := stems[stem.casefold()]) == 1 else f"{stem}.{count}.png"
            picture.save(file := io.BytesIO(), "PNG")
            written[name], findings = (
                file.getvalue(),
                findings or [{"file": str(output.out / name)}] * isinstance(task, Restoration),
            )
        found.append(findings)
    if output.out is not None:
        storage.write_folder(output.out, written, output.force)
    return found


def _of_image(
    loaded: LoadedModel, task: Predictive, image: Image.Image
) -> tuple[Findings, Image.Image | None]:
    """In the image's own pixels, and all of it."""
    settings, size = loaded.preprocessing, (image.height, image.width)
    if isinstance(task, Restoration):
        settings = replace(settings, size=size)
    elif isinstance(task, Segmentation) and not settings.pad:
        settings = replace(settings, squash=True, crop=1.0)
    (prediction,) = task.predict(loaded.model, Batch((settings.normalise(settings.pixels(image))[None],)))
    height, width, top, left = settings.frame(*size)
    if isinstance(task, Restoration):
        picture = pictures.of_pixels(settings.denormalise(prediction))
        return [], picture.convert("L") if len(prediction) == 1 else picture
    if isinstance(task, Detection):
        boxes, sides = task.as_truth(prediction), torch.tensor(image.size * 2)
        shares = (boxes.corners + torch.tensor([left, top] * 2)) / torch.tensor([width, height] * 2)
        boxes = boxes._replace(corners=shares.clamp(0, 1) * sides)
        findings = [
            _named(loaded, index) | {"probability": score, "box": [round(x, 1) for x in corners]}
            for corners, score, index in zip(*(x.tolist() for x in boxes), strict=True)
        ]
        return findings, task.drawn(image, boxes, loaded.class_names)
    if isinstance(task, Segmentation):
        classes = Image.fromarray(mask_of(prediction, settings.size).int().numpy(force=True))
        mask = classes.crop((-left, -top, width - left, height - top)).resize(
            image.size, Image.Resampling.NEAREST
        )
        areas = np.bincount(np.asarray(mask).ravel()) / (image.width * image.height)
        findings = [_named(loaded, int(x)) | {"share": areas[x]} for x in np.argsort(-areas) if areas[x]]
        return findings, pictures.with_palette(mask) if task.classes <= 256 else mask.convert("I;16")
    return [{"embedding": prediction.tolist()}], None
