"""What `secateur.prune` returns."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from secateur import storage


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    model: nn.Module
    report: dict[str, Any]

    def save(self, folder: str | Path, *, force: bool = False) -> None:
        storage.save(
            self.model, folder, extras={"report.json": json.dumps(self.report, indent=1)}, force=force
        )
