"""The output folder of a long command: claimed before the work, and resumed after an interruption."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateur import distributed, storage
from secateur.cli.session import invocation
from secateur.images import ImageSet
from secateur.report.table import Table

# What these name is fingerprinted instead, or has no bearing on the result.
_NOT_SETTINGS = ("data", "val", "test", "weights", "out", "force")


@contextmanager
def checkpoints_for(
    out: Path | None, splits: Mapping[str, ImageSet], weights: str | None
) -> Iterator[Path | None]:
    if out is None:
        yield None
        return
    flags = {name: value for name, value in invocation.get().flags.items() if name not in _NOT_SETTINGS}
    data = {name: images.fingerprint() for name, images in splits.items()}
    facts = {
        "command": invocation.get().arguments[0],
        "weights": weights,
        "processes": distributed.world_size(),
    }
    with storage.resumable(out, flags | data | facts) as folder:
        yield folder


def signed(report: Mapping[str, Any]) -> dict[str, Any]:
    return {**report, "command": str(invocation.get())}


def saved_in(folder: Path | None, tables: list[Table]) -> list[Table]:
    if folder is None:
        return tables
    *others, last = tables
    return [*others, replace(last, notes=[*last.notes, f"Saved. The report is {folder / 'report.html'}"])]
