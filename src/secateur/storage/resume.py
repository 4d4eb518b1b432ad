"""The side folder in which a long run keeps its checkpoints."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from secateur.distributed import on_first, rank
from secateur.errors import SecateurError
from secateur.storage.atomic import beside, explained, locked, real_path

STAMP = "run.json"


@contextmanager
def resumable(out: str | Path | None) -> Iterator[Path | None]:
    """`OUT.partial`, locked for this run, which must `claim` it. It goes when the block succeeds.

    Every rank must call this.
    """
    if out is None:
        yield None
        return
    folder = Path(f"{real_path(out)}.partial")
    with ExitStack() as stack:
        on_first(lambda: stack.enter_context(locked(folder, "running", patience=0)))
        succeeded = False
        try:
            yield folder
            succeeded = True
        finally:
            if rank() == 0 and (folder / STAMP).exists() and (succeeded or not _has_checkpoints(folder)):
                _discard(folder)


def claim(folder: Path, settings: Mapping[str, Any]) -> bool:
    """`settings` is all that decides the result, with fingerprints. True if there is work to resume."""

    def start() -> bool:
        if is_resumed := _has_checkpoints(folder):
            _require_same(folder / STAMP, settings)
        else:
            with explained(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / STAMP).write_text(_stamp(settings))
        return is_resumed

    return on_first(start)


def _stamp(settings: Mapping[str, Any]) -> str:
    return json.dumps(dict(settings), indent=1, default=str) + "\n"


def _has_checkpoints(folder: Path) -> bool:
    return folder.is_dir() and any(entry.name != STAMP for entry in folder.iterdir())


def _require_same(stamp: Path, settings: Mapping[str, Any]) -> None:
    folder, now = stamp.parent, json.loads(_stamp(settings))
    try:
        before = {**json.loads(stamp.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise SecateurError(f"{folder}: is in the way, and is not a Secateur run; move it") from error
    changes = [
        f"{key} was {before.get(key)!r:.60}, now {now.get(key)!r:.60}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise SecateurError(
            f"{folder}: holds an unfinished run with other settings ({'; '.join(changes)}); "
            "repeat those to resume it, or delete it to start again"
        )


def _discard(folder: Path) -> None:
    """Rename first, so that a kill never leaves half a run to resume."""
    trash = beside(folder, "trash")
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(folder.rename(trash))
