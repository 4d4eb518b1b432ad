"""Parquet shards in the Hugging Face image-dataset layout."""

import json
import os
import tempfile
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from secateur.data.images.columns import Column
from secateur.data.images.imageset import EncodedImages, stamp
from secateur.errors import SecateurError

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_JUMPS_BEFORE_UNPACKING = 2  # one to check a sparse sample, and one to read it


@dataclass(frozen=True)
class _RowGroup:
    shard: Path
    column: str
    number: int
    first_row: int
    """Within the shard."""
    first_index: int
    """Within the whole set."""

    def images(self) -> Iterator[bytes]:
        with _opened(self.shard) as file:
            for batch in file.iter_batches(64, [self.number], [self.column], use_threads=False):
                cells = batch.column(0)
                if pa.types.is_struct(cells.type):
                    cells = cells.field("bytes")
                yield from (cell or b"" for cell in cells.to_pylist())


class _Reader:
    """Single rows from a format that can only be scanned from the start of a row group.

    Reading in order carries on the open scan. A group that is jumped into again and again is unpacked
    into a temporary file, where one image can be read without its neighbours.
    """

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._scan: Iterator[bytes] = iter(())
        self._scanned: _RowGroup | None = None
        self._next_row = 0
        self._jumps: Counter[_RowGroup] = Counter()
        self._offsets: dict[_RowGroup, np.ndarray] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    def read(self, group: _RowGroup, row: int) -> bytes:
        if group != self._scanned or row < self._next_row:
            self._jumps[group] += row > 0
            if self._jumps[group] > _JUMPS_BEFORE_UNPACKING:
                return self._unpacked(group, row)
            self._scan, self._next_row = group.images(), 0
        self._scanned = None  # a scan that fails cannot be carried on
        image = next(islice(self._scan, row - self._next_row, None))
        self._scanned, self._next_row = group, row + 1
        return image

    def _unpacked(self, group: _RowGroup, row: int) -> bytes:
        if group not in self._offsets:
            end = self._file.seek(0, os.SEEK_END)
            try:
                self._offsets[group] = np.cumsum([end, *map(self._file.write, group.images())])
                self._file.flush()
            except OSError as error:
                place = tempfile.gettempdir()
                raise SecateurError(f"{place}: cannot unpack {group.shard} ({error}); set TMPDIR") from error
        start, stop = self._offsets[group][row : row + 2].tolist()
        self._file.seek(start)
        return self._file.read(stop - start)


class ParquetImages(EncodedImages):
    def __init__(self, source: str, shards: list[Path]) -> None:
        self._shards = shards
        self._groups: list[_RowGroup] = []
        self._length = 0
        self._reader: _Reader | None = None
        labels, names = zip(*map(self._add, shards), strict=True)
        if not self._length:
            raise SecateurError(f"{source}: no images found")
        for shard, its_labels, its_names in zip(shards, labels, names, strict=True):
            if its_names != names[0] or (its_labels is None) != (labels[0] is None):
                raise SecateurError(f"{shard}: its classes differ from those of {shards[0].name}")
        super().__init__(source, None if labels[0] is None else np.concatenate(labels), names[0])

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def name(self, index: int) -> str:
        group = self._group_of(index)
        return f"{group.shard}, row {group.first_row + index - group.first_index}"

    def _add(self, shard: Path) -> tuple[np.ndarray | None, list[str] | None]:
        """Index a shard's row groups; return its labels and class names."""
        with _opened(shard) as file:
            schema, column, row = file.schema_arrow, _image_column(shard, file.schema_arrow), 0
            for number in range(file.num_row_groups):
                self._groups.append(_RowGroup(shard, column, number, row, self._length + row))
                row += file.metadata.row_group(number).num_rows
            self._length += row
            label = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
            if label is None:
                return None, None
            labels = file.read([label]).column(0).to_pylist()
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")
        if all(value is None for value in labels):
            return np.full(row, -1), names
        if None in labels:
            raise SecateurError(f"{shard}, row {labels.index(None)}: the label is missing")
        if isinstance(labels[0], list | dict):
            raise SecateurError(f"{shard}: each '{label}' must be one class number or name")
        return np.array(labels), names

    def _group_of(self, index: int) -> _RowGroup:
        return self._groups[bisect_right(self._groups, index, key=lambda group: group.first_index) - 1]

    def _encoded(self, indices: list[int]) -> Iterator[tuple[int, bytes]]:
        if self._reader is None or self._reader.owner != os.getpid():  # forked workers must not share it
            self._reader = _Reader()
        for index in indices:
            group = self._group_of(index)
            yield index, self._reader.read(group, index - group.first_index)

    def _identity(self) -> Iterable[bytes]:
        return map(stamp, self._shards)


def require_one_split(shards: list[Path]) -> None:
    """For files whose names give no split, as a column may do so instead."""
    values: dict[str, set[str]] = defaultdict(set)
    for shard in shards:
        with _opened(shard) as file:
            for field in file.schema_arrow:
                if field.type not in (pa.binary(), pa.large_binary()) and not pa.types.is_nested(field.type):
                    values[field.name].update(map(str, file.read([field.name])[0].unique().to_pylist()))
    for name, cells in values.items():
        if len(cells) > 1 and name not in _LABEL_COLUMNS and Column(name, list(cells)).may_hold_splits():
            raise SecateurError(
                f"{shards[0]}: its column '{name}' may hold the splits; "
                "write each split to a file that is named after it, such as train.parquet"
            )


@contextmanager
def _opened(shard: Path) -> Iterator[pq.ParquetFile]:
    try:
        # A read buffer keeps a huge row group from being loaded whole.
        with pq.ParquetFile(shard, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise SecateurError(f"{shard}: unreadable Parquet file ({' '.join(str(error).split())})") from error


def _image_column(shard: Path, schema: pa.Schema) -> str:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return kind in (pa.binary(), pa.large_binary())

    columns = [field.name for field in schema if holds_bytes(field.type)]
    columns = [name for name in columns if name in ("image", "img")] or columns
    if len(columns) != 1:
        raise SecateurError(f"{shard}: expected one column of encoded images among {', '.join(schema.names)}")
    return columns[0]
