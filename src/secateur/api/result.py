"""What `secateur.prune` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from secateur import storage
from secateur.report import tables
from secateur.report.table import Table, Tabulated


@dataclass(frozen=True, eq=False, repr=False)
class Result(Tabulated):
    model: nn.Module
    report: dict[str, Any]
    """The contents of `report.json`."""

    def save(self, folder: str | Path, *, force: bool = False) -> None:
        """Write the weights, the plan and the reports, all or none. `force` replaces an earlier result."""
        from secateur.report import pages

        storage.save(self.model, folder, extras=pages.files(self.report, pages.pruning), force=force)

    def tables(self) -> list[Table]:
        return [tables.headline(self.report)]
