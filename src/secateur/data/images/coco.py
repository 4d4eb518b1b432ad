"""COCO's JSON annotations."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from secateur.data.images.annotations import AnnotatedImages, BoxAnnotations
from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import entries, split_mentioned
from secateur.errors import SecateurError

_WITHOUT_BOXES = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")


def coco_files(folder: Path) -> list[tuple[str, Path]]:
    """Each with its split: in the folder itself, in `annotations/`, or in a split's own folder."""
    inner = [
        x
        for x in entries(folder)
        if x.is_dir() and (x.name.lower() == "annotations" or split_mentioned(x.name))
    ]
    return [
        (split_mentioned(str(file.relative_to(folder).with_suffix(""))) or "all", file)
        for place in (folder, *inner)
        for file in entries(place)
        if file.suffix.lower() == ".json" and not file.name.startswith(_WITHOUT_BOXES)
        if b'"annotations"' in file.read_bytes()
    ]


def open_coco(path: Path) -> ImageSet:
    try:
        return _opened(path, json.loads(path.read_bytes()))
    except SecateurError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SecateurError(f"{path}: not COCO annotations ({type(error).__name__}: {error})") from error


def _opened(path: Path, fields: dict[str, Any]) -> ImageSet:
    images = {image["id"]: image for image in fields["images"]}
    used = {annotation["category_id"] for annotation in fields["annotations"]}
    # Roboflow adds a parent of all the classes, which nothing belongs to.
    parents = {x.get("supercategory") for x in fields["categories"] if x.get("supercategory") != x["name"]}
    categories = [x for x in fields["categories"] if x["id"] in used or x["name"] not in parents]
    categories.sort(key=lambda category: category["id"])
    labels = {category["id"]: label for label, category in enumerate(categories)}
    rows: dict[Any, list[list[float]]] = {key: [] for key in images}
    for annotation in fields["annotations"]:
        image, (left, top, width, height) = images[annotation["image_id"]], map(float, annotation["bbox"])
        sides = [float(image["width"]), float(image["height"])]
        if not (np.isfinite([left, top, width, height, *sides]).all() and min(sides) > 0):
            raise SecateurError(
                f"{path}: {image['file_name']} has the box {annotation['bbox']} and the size {sides}; "
                "those must be finite, and the size positive"
            )
        corners = np.array([left, top, left + width, top + height]) / (sides * 2)
        rows[image["id"]].append(
            [labels[annotation["category_id"]], int(annotation.get("iscrowd", 0)), *corners]
        )
    names = [image["file_name"].replace("\\", "/") for image in images.values()]
    folder, tables = _folder_of(path, names[0]), [np.reshape(x, (-1, 6)) for x in rows.values()]
    boxes = BoxAnnotations(
        str(path), tables, [str(category["name"]) for category in categories], list(map(int, labels))
    )
    return AnnotatedImages(str(path), [folder / name for name in names], boxes)


def _folder_of(path: Path, image: str) -> Path:
    """`instances_val2017.json` goes with `val2017/`."""
    parts = path.stem.rpartition("_")[2], split_mentioned(path.stem) or "", ""
    roots = path.absolute().parents[:2]
    places = (root / inner / part for part in parts for root in roots for inner in ("", "images"))
    if (folder := next((x for x in places if (x / image).is_file()), None)) is None:
        raise SecateurError(
            f"{path}: its image {image} is not beside it, in images/, or in the split's folder"
        )
    return folder
