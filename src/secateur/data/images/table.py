"""A CSV of image paths, with optional labels and splits."""

import csv
import re
import unicodedata
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import numpy as np

from secateur.data.images.columns import Column, file_column, label_column, split_column
from secateur.data.images.folders import FileImages
from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import is_image, split_named
from secateur.errors import SecateurError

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
    header = above[-1] if above else [None] * max(map(len, rows.values()))
    for line, cells in rows.items():
        if len(cells) > len(header):
            raise SecateurError(
                f"{path}, line {line}: more cells than columns; quote a value that holds the separator"
            )
    columns = [
        Column(heading, cells)
        for heading, cells in zip(header, zip_longest(*rows.values(), fillvalue=""), strict=False)
    ]
    file = file_column(path, columns)
    splits = split_column(path, [column for column in columns if column is not file])
    label = label_column(path, [column for column in columns if column not in (file, splits)])

    files, labels = defaultdict(list), defaultdict(list)
    for row, line in enumerate(rows):
        where, split = f"{path}, line {line}", "all"
        if splits and not (split := split_named(splits.cells[row]) or ""):
            raise SecateurError(f"{where}: the split must be train, val or test, not {splits.cells[row]!r}")
        files[split].append(_existing(path.parent, file.cells[row], where))
        labels[split].append(label.cells[row] if label else "")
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
