"""The YOLO layout: beside `images/`, `labels/` has a text file for each image, and a YAML file names them."""

from pathlib import Path
from typing import Any

import numpy as np

from secateur.data.images.annotations import AnnotatedImages, BoxAnnotations
from secateur.data.images.folders import FileImages
from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import images_under, split_named
from secateur.errors import SecateurError

_OVERHANG = 0.05
"""Annotation tools round, so a share may lie a little outside the image."""


def open_yaml(path: Path) -> dict[str, ImageSet]:
    """Its `download` entry is never run."""
    import yaml

    try:
        fields = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SecateurError(f"{path}: not readable as YAML ({' '.join(str(error).split()):.300})") from error
    entries = fields.items() if isinstance(fields, dict) else ()
    listed = {split: x for key, x in entries if (split := split_named(str(key))) and x}
    if not listed:
        raise SecateurError(f"{path}: names no train, val or test images")
    roots = [path.parent / str(fields.get("path") or ""), path.parent]
    return {
        split: with_boxes(
            f"{path} ({split})", _listed(path, roots, x), _names(path, fields), "kpt_shape" in fields
        )
        for split, x in listed.items()
    }


def with_boxes(
    source: str, images: list[Path], names: list[str] | None = None, has_points: bool = False
) -> ImageSet:
    """An image without a file of labels shows nothing, unless none has one."""
    files = [label_file(image) for image in images]
    if not any(file.is_file() for file in files):
        return FileImages(source, images)
    rows = [_rows(file, names, has_points) if file.is_file() else np.zeros((0, 6)) for file in files]
    return AnnotatedImages(source, images, BoxAnnotations(source, rows, names))


def label_file(image: Path) -> Path:
    parts = list(image.absolute().with_suffix(".txt").parts)
    if "images" in parts:
        parts[-1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _listed(yaml: Path, roots: list[Path], given: Any) -> list[Path]:
    images: list[Path] = []
    for entry in (str(x).replace("\\", "/") for x in (given if isinstance(given, list) else [given])):
        # Roboflow writes ../train/images for a folder beside the file.
        places = (root / name for name in (entry, entry.removeprefix("../")) for root in roots)
        if (place := next((x for x in places if x.exists()), None)) is None:
            raise SecateurError(f"{yaml}: {entry} is not in {roots[0]}")
        if place.is_dir():
            images += images_under(place, {})
        else:
            images += [
                place.parent / line.strip().replace("\\", "/") for line in _lines(place) if line.strip()
            ]
    return images


def _names(path: Path, fields: dict[str, Any]) -> list[str] | None:
    match names := fields.get("names"):
        case None:
            return None
        case list():
            return list(map(str, names))
        case dict() if set(map(str, names)) == set(map(str, range(len(names)))):
            return [str(names[key]) for key in sorted(names, key=int)]
    raise SecateurError(f"{path}: names must be a list, or be numbered from 0 without a gap")


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", "replace").splitlines()


def _rows(file: Path, names: list[str] | None, has_points: bool) -> np.ndarray:
    rows = []
    for number, line in enumerate(_lines(file), 1):
        try:
            rows += [_row(line, names, has_points)] if line.strip() else []
        except ValueError as error:
            raise SecateurError(f"{file}, line {number}: {error}") from error
    return np.array(list(dict.fromkeys(rows))).reshape(-1, 6)


def _row(line: str, names: list[str] | None, has_points: bool) -> tuple[float, ...]:
    """A class and then a centre and a size, or the points of an outline."""
    label, *numbers = map(float, line.split())
    if len(numbers) > 5 and len(numbers) % 2 == 0 and not has_points:
        values = np.reshape(numbers, (-1, 2))
        corners = *values.min(0), *values.max(0)
    elif len(numbers) in (4, 5) or (has_points and len(numbers) > 4):
        centre, size = values = np.reshape(numbers[:4], (2, 2))
        corners = *(centre - size / 2), *(centre + size / 2)
    else:
        raise ValueError("expected a class, and a box's centre, width and height")
    if not (label.is_integer() and 0 <= label < (np.inf if names is None else len(names))):
        raise ValueError(f"{label:g} is not a class")
    if not ((values >= -_OVERHANG) & (values <= 1 + _OVERHANG)).all():
        raise ValueError("coordinates must be shares of the image's sides, from 0 to 1")
    return label, 0, *corners
