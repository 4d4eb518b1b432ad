"""State on disk that outlives a kill."""

import os
import pickle
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from secateur import distributed
from secateur.errors import SecateurError


class Checkpoints:
    """One saved state, made of tensors and plain Python values. With no folder, nothing is kept.

    `checkpoints / name` is the place for a piece of work within this one, such as one call of `fit`:

        state = checkpoints.load() or first_state
        while not finished(state):
            fit(..., checkpoints=checkpoints / f"round-{state['round']}")
            checkpoints.save(state := next_state)

    The caller sees to it that a folder is resumed only with the settings and data that filled it.
    """

    def __init__(self, folder: str | Path | None = None, every: float = 60.0) -> None:
        self.folder = None if folder is None else Path(folder)
        self.every = every
        self._saved_at = time.monotonic()

    def __truediv__(self, name: str) -> Checkpoints:
        return Checkpoints(self.folder and self.folder / "within" / name, self.every)

    @property
    def due(self) -> bool:
        """Whether `every` seconds have passed since the last save. Processes may disagree."""
        return self.folder is not None and time.monotonic() - self._saved_at >= self.every

    def save(self, state: Any) -> None:
        """Replace the state atomically, and drop the work within, which it supersedes."""
        if self.folder is None or distributed.rank() > 0:
            return
        partial = self.folder / "state.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:  # torch reports a full disk as either
            raise SecateurError(f"cannot write a checkpoint in {self.folder}: {error}") from error
        partial.replace(self.folder / "state.pt")
        shutil.rmtree(self.folder / "within", ignore_errors=True)
        self._saved_at = time.monotonic()

    def load(self) -> Any:
        """The last state, on the CPU, or None. Every process must call this; only the first reads."""
        if (folder := self.folder) is None:
            return None
        return distributed.on_first(lambda: _read(folder / "state.pt"))


def _read(path: Path) -> Any:
    if not path.exists():
        return None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise SecateurError(f"{path} is not a readable checkpoint; delete it to start again") from error
