"""Outputs that appear whole or not at all, and that replace only what Secateur wrote.

The `write_` functions do nothing except on rank 0, and never wait for the other ranks.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from secateur.distributed import on_first, rank
from secateur.errors import SecateurError

MANIFEST = ".secateur.json"

Recogniser = Callable[[Path], bool]
"""Whether Secateur wrote this file."""


def check_writable(folder: str | Path, force: bool = False) -> None:
    """Let a command refuse before long work. Every rank must call this."""
    on_first(lambda: _check_folder(folder, force))


def write_folder(folder: str | Path, files: Mapping[str, str | bytes], force: bool = False) -> None:
    if rank() != 0:
        return
    if odd := [name for name in files if Path(name).name != name or name in ("", "..", MANIFEST)]:
        raise SecateurError(f"{folder}: cannot hold a file named {odd[0]!r}")
    target = real_path(folder)
    new, old = beside(target, "new"), beside(target, "old")
    with locked(target), explained(folder):
        try:
            _settle(target)
            _check_folder(folder, force)
            new.mkdir()
            digests = {name: _write(new / name, content) for name, content in files.items()}
            _write(new / MANIFEST, json.dumps(digests, indent=1) + "\n")
            if target.exists():
                shutil.copymode(target, new)
                target.rename(old)  # no portable call swaps two folders; `finished` covers the gap
            new.rename(target)
        finally:
            _settle(target)


def write_file(path: str | Path, content: str | bytes, force: bool = False, *, is_ours: Recogniser) -> None:
    if rank() != 0:
        return
    target = real_path(path)
    new = beside(target, "part")
    with locked(target), explained(path):
        check_file(path, force, is_ours)
        try:
            _write(new, content)
            new.replace(target)
        finally:
            new.unlink(missing_ok=True)


def finished(folder: str | Path) -> Path:
    """Where the last finished result is: `folder`, unless a run was killed in the instant of replacing it."""
    folder = Path(folder).expanduser()
    if not folder.exists() and (old := beside(real_path(folder), "old")).exists():
        return old
    return folder


def real_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def beside(target: Path, role: str) -> Path:
    return target.parent / f".{target.name}.secateur-{role}"


@contextmanager
def locked(target: Path, role: str = "lock", patience: float = 60) -> Iterator[None]:
    """Keep other runs from `target`, waiting `patience` seconds for one. A kill frees the lock."""
    path = beside(target, role)
    lock = FileLock(path, timeout=patience)
    with explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise SecateurError(f"{target}: another run is using it") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses while it is open, and there filelock removes it
            path.unlink()
        lock.release()


@contextmanager
def explained(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SecateurError(f"{path}: cannot write ({error.strerror or error})") from error


def _settle(target: Path) -> None:
    """Finish or undo a replacement, however far it got."""
    new, old, trash = (beside(target, role) for role in ("new", "old", "trash"))
    shutil.rmtree(trash, ignore_errors=True)
    if old.exists():
        old.rename(trash if target.exists() else target)  # a half-deleted folder must never pass for `old`
    for leftover in (new, trash):
        shutil.rmtree(leftover, ignore_errors=True)


def _check_folder(folder: str | Path, force: bool) -> None:
    target = real_path(folder)
    with explained(folder):
        _check_parent(folder)
        if target == Path.cwd() or os.path.ismount(target):
            raise SecateurError(
                f"{folder}: the current folder or a mount point cannot be replaced; name a folder inside it"
            )
        present = finished(target)
        if not present.exists():
            return
        if not present.is_dir():
            raise SecateurError(f"{folder}: is a file, not a folder")
        if foreign := _foreign(present):
            raise SecateurError(
                f"{folder}: holds {foreign[0]}, which is not as Secateur saved it there; "
                "move it, or choose another folder"
            )
        if any(present.iterdir()):
            _require_force(folder, force)


def check_file(path: str | Path, force: bool, is_ours: Recogniser) -> None:
    target = real_path(path)
    with explained(path):
        _check_parent(path)
        if target.exists():
            if not (target.is_file() and is_ours(target)):
                raise SecateurError(f"{path}: exists, and Secateur did not write it; choose another name")
            _require_force(path, force)


def _check_parent(path: str | Path) -> None:
    target = real_path(path)
    parent = next((parent for parent in target.parents if parent.exists()), target)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise SecateurError(f"{path}: cannot write, as {parent} is not a writable folder")


def _require_force(path: str | Path, force: bool) -> None:
    if not force:
        raise SecateurError(f"{path}: already exists; replace it with --force (force=True)")


def _foreign(folder: Path) -> list[str]:
    """The entries that the manifest does not vouch for: added by someone else, or edited since."""
    try:
        digests = {**json.loads((folder / MANIFEST).read_bytes())}
    except OSError, ValueError, TypeError:
        return sorted(entry.name for entry in folder.iterdir())
    return sorted(
        entry.name
        for entry in folder.iterdir()
        if entry.name != MANIFEST
        and not (entry.name in digests and entry.is_file() and _digest(entry) == digests[entry.name])
    )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(path: Path, content: str | bytes) -> str:
    """Write through to the disk, and return the digest."""
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    return _digest(path)
