"""What `secateur.prune` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from secateur import storage
from secateur.backends import Executable
from secateur.backends.exporting import write_export
from secateur.checksum import digest
from secateur.errors import SecateurError
from secateur.graph import named_tensors
from secateur.report import tables
from secateur.report.table import Table, Tabulated
from secateur.storage.folder import EXPORT


@dataclass(frozen=True, eq=False)
class Shipment:
    executable: Executable
    notes: str
    weights: str
    """A digest of those that it was built from."""

    @classmethod
    def of(cls, model: nn.Module, executable: Executable, notes: str) -> Self:
        return cls(executable, notes, digest(named_tensors(model).values()))

    def is_of(self, model: nn.Module) -> bool:
        return digest(named_tensors(model).values()) == self.weights


@dataclass(frozen=True, eq=False, repr=False)
class Result(Tabulated):
    model: nn.Module
    """A float module that trains, whatever the runtime's precision."""
    report: dict[str, Any]
    """The contents of `report.json`."""
    _shipment: Shipment

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that the result expects, if it takes one batch of images."""
        size = self.report["input_size"]["after"]
        return size and tuple(size)

    def export(self, path: str | Path, *, force: bool = False) -> None:
        """Write the very graph that was timed and scored. `force` replaces an earlier export."""
        if not self._shipment.is_of(self.model):
            raise SecateurError(
                "the model's weights have changed since it was timed and scored; `secateur.export` writes it "
                "in float32, and `secateur.prune` with keep_macs=1 at any precision"
            )
        write_export(self._shipment.executable, self._shipment.notes, path, force)

    def save(self, folder: str | Path, *, force: bool = False) -> None:
        """Write the weights, the plan, the reports and the timed file, all or none.

        `force` replaces an earlier result.
        """
        from secateur.report import pages

        extras: dict[str, str | bytes] = {**pages.files(self.report, pages.pruning)}
        if (file := self._shipment.executable.file) and self._shipment.is_of(self.model):
            extras[EXPORT] = file
        storage.save(self.model, folder, extras=extras, force=force)

    def tables(self) -> list[Table]:
        return [table for table in (tables.ladder(self.report), tables.headline(self.report)) if table.rows]
