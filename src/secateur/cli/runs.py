"""What a command adds to a report, and to the tables that it prints."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateur.cli.session import invocation
from secateur.report.table import Table


def signed(report: Mapping[str, Any]) -> dict[str, Any]:
    return {**report, "command": str(invocation.get())}


def saved_in(folder: Path | None, tables: list[Table]) -> list[Table]:
    if folder is None:
        return tables
    *others, last = tables
    return [*others, replace(last, notes=[*last.notes, f"Saved. The report is {folder / 'report.html'}"])]
