"""A CSV of image paths, with optional labels and splits."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from secateur.errors import SecateurError
from secateur.images.folders import FileImages
from secateur.images.imageset import ImageSet
from secateur.images.layout import is_image, split_named

_LABEL_HEADINGS = ("label", "labels", "class", "class_name", "category", "target")


def open_table(path: Path) -> dict[str, ImageSet]:
    rows = _rows(path)
    first = next((line for line, cells in rows.items() if any(map(is_image, cells))), None)
    if first is None:
        raise SecateurError(f"{path}: no column holds image file names, such as cats/1.jpg")
    above = [rows.pop(line) for line in list(rows) if line < first]
    if any(len(cells) > 1 for cells in above[:-1]):  # only a title may stand above the header
        raise SecateurError(f"{path}: the rows above line {first} name no image file")
    header = [cell.lower() for cell in above[-1]] if above else []
    file_at = [is_image(cell) for cell in rows[first]].index(True)
    split_at = header.index("split") if "split" in header else None
    others = set(range(len(header or rows[first]))) - {file_at, split_at}
    label_at = _label_column(path, header, others)

    files, labels = defaultdict(list), defaultdict(list)
    for line, cells in rows.items():
        where, row = f"{path}, line {line}", defaultdict(str, enumerate(cells))
        if len(cells) > len(header or rows[first]):
            raise SecateurError(f"{where}: more cells than columns; quote a value that holds the separator")
        split = "all" if split_at is None else split_named(row[split_at])
        if split is None:
            raise SecateurError(f"{where}: the split must be train, val or test")
        file = path.parent / row[file_at].replace("\\", "/")
        if not file.is_file():
            raise SecateurError(f"{where}: there is no file {file}")
        files[split].append(file)
        labels[split].append("" if label_at is None else row[label_at])
    return {
        split: FileImages(str(path), files[split], _parsed(path, files[split], labels[split]))
        for split in files
    }


def _rows(path: Path) -> dict[int, list[str]]:
    """The rows that are not blank, by line number, without their trailing empty cells."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise SecateurError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from error
    separator = max(",;\t|", key=lambda mark: sum(mark in line for line in lines))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[reader.line_num] = cells
    return rows


def _label_column(path: Path, header: list[str], candidates: set[int]) -> int | None:
    for heading in _LABEL_HEADINGS:
        if heading in header:
            return header.index(heading)
    if len(candidates) > 1:
        raise SecateurError(f"{path}: several columns could hold the labels; head one of them 'label'")
    return min(candidates, default=None)


def _parsed(path: Path, files: list[Path], labels: list[str]) -> list[int] | list[str] | None:
    if not any(labels):
        return None
    if not all(labels):
        raise SecateurError(f"{path}: {files[labels.index('')]} has no label")
    if all(re.fullmatch(r"-?\d+(\.0+)?", label) for label in labels):
        return [int(float(label)) for label in labels]
    return labels
