"""A CSV of image paths, with optional labels and splits."""

import csv
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from secateur.errors import SecateurError
from secateur.images.folders import FileImages
from secateur.images.imageset import ImageSet
from secateur.images.layout import is_image, split_named

_LABEL_HEADINGS = ("label", "labels", "class", "class_name", "category", "target")
_ROW_NUMBER_HEADING = re.compile(r"|(.*[_ ])?(id|idx|index)|unnamed: 0")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]\d+)?", re.I)
_NO_VALUE = re.compile(r"|nan|#?n/a|null|#.+[!?]", re.I)  # as pandas, databases and spreadsheets write it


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
        split = "all"
        if split_at is not None and not (split := split_named(row[split_at]) or ""):
            raise SecateurError(f"{where}: the split must be train, val or test, not {row[split_at]!r}")
        files[split].append(_existing(path.parent, row[file_at], where))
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
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows[reader.line_num] = cells
    except csv.Error as error:
        raise SecateurError(f"{path}, line {reader.line_num}: {error}; is a quote left open?") from error
    return rows


def _existing(folder: Path, name: str, where: str) -> Path:
    name = name.replace("\\", "/")
    # macOS decomposes the accents in file names, and most other software composes them.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if (folder / spelling).is_file():
            return folder / spelling
    raise SecateurError(f"{where}: there is no file {str(folder / name)!r:.300}")


def _label_column(path: Path, header: list[str], candidates: set[int]) -> int | None:
    for heading in _LABEL_HEADINGS:
        if heading in header:
            return header.index(heading)
    candidates = candidates - {
        at for at, heading in enumerate(header) if _ROW_NUMBER_HEADING.fullmatch(heading)
    }
    if len(candidates) > 1:
        raise SecateurError(f"{path}: several columns could hold the labels; head one of them 'label'")
    return min(candidates, default=None)


def _parsed(path: Path, files: list[Path], labels: list[str]) -> np.ndarray | None:
    missing = [file for file, label in zip(files, labels, strict=True) if _NO_VALUE.fullmatch(label)]
    if len(missing) == len(files):
        return None
    if missing:
        raise SecateurError(f"{path}: {missing[0]} has no label")
    if all(map(_NUMBER.fullmatch, labels)):
        return np.array(labels, float)
    labels = [unicodedata.normalize("NFC", label) for label in labels]
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(labels):
        first = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label and len(label) > 1:  # "a" and "A" are two classes of handwriting
            raise SecateurError(
                f"{path}: the labels {first!r} and {label!r} look like one class; spell it one way"
            )
    return np.array(labels)
