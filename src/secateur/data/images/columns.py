"""Which of a table's columns hold the files, the labels and the splits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from secateur.data.images.layout import folded, is_image, split_mentioned, split_named
from secateur.errors import SecateurError

_FILE_HEADING = re.compile(r"(image|img|file)? ?(path|name|file)?")
_LABEL_HEADING = re.compile(r"(labels?|class|category|target)( ?(name|id|idx|index|label))?")
_SPLIT_HEADING = re.compile(r"\b(splits?|set|subset|partition|phase|usage|hold ?out)\b")
_ROW_NUMBER_HEADING = re.compile(r"|(.* )?(id|idx|index)|unnamed: 0")
_MOST_SPLITS = 8


@dataclass(frozen=True, eq=False)
class Column:
    heading: str | None
    cells: Sequence[str]

    @property
    def title(self) -> str:
        return folded(self.heading or "")

    def may_hold_splits(self) -> bool:
        if _LABEL_HEADING.fullmatch(self.title) or any(map(is_image, self.cells)):
            return False
        if _SPLIT_HEADING.search(self.title) or split_mentioned(self.title):  # such as is_valid
            return True
        values = set(self.cells)
        return len(values) <= _MOST_SPLITS and any(map(split_mentioned, values))


def file_column(path: Path, columns: list[Column]) -> Column:
    found = [column for column in columns if is_image(column.cells[0])]
    found = [column for column in found if column.title and _FILE_HEADING.fullmatch(column.title)] or found
    found = [column for column in found if column.title == "path"] or found
    if len(found) > 1:
        raise SecateurError(f"{path}: several columns name images; head the one to read 'path'")
    return found[0]


def split_column(path: Path, columns: list[Column]) -> Column | None:
    headed = [column for column in columns if column.title == "split"]
    found = headed or [column for column in columns if column.may_hold_splits()]
    if len(found) > 1:
        raise SecateurError(f"{path}: several columns could hold the splits; head only one of them 'split'")
    if found and not headed and (odd := {cell for cell in found[0].cells if not split_named(cell)}):
        raise SecateurError(
            f"{path}: the column with {min(odd)!r} may hold the splits; give the table a column headed "
            "'split', of train, val and test, or head this one 'label', or remove it"
        )
    return found[0] if found else None


def label_column(path: Path, columns: list[Column]) -> Column | None:
    """One that is headed as such, or the only other column of a table without a header."""
    found = [column for column in columns if column.title == "label"]
    found = found or [column for column in columns if _LABEL_HEADING.fullmatch(column.title)]
    if found:
        pairs = set(zip(*(column.cells for column in found), strict=True))
        if any(len(set(column.cells)) < len(pairs) for column in found):
            raise SecateurError(f"{path}: several columns could hold the labels; head only one 'label'")
        # Of class_id and class_name, the names hold whatever the model's order.
        return min(found, key=lambda column: column.cells[0].isdecimal())
    if len(columns) == 1 and columns[0].heading is None and not _counts_rows(columns[0].cells):
        return columns[0]
    if any(column.heading is None or not _ROW_NUMBER_HEADING.fullmatch(column.title) for column in columns):
        raise SecateurError(f"{path}: no column is headed 'label'; head one so, or keep only the files")
    return None


def _counts_rows(cells: Sequence[str]) -> bool:
    return len(cells) > 2 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
