import errno
import itertools
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from secateur.errors import SecateurError
from secateur.storage import atomic, check_writable, claim, resumable, write_file, write_folder

OLD, NEW = {"a": "old", "b": "old"}, {"a": "new", "c": "new"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != atomic.MANIFEST}


def is_ours(path):
    return path.read_text() in ("old", "new")


def test_only_force_replaces_a_result(out):
    out.mkdir()
    check_writable(out)
    write_folder(out, OLD)
    for attempt in (lambda: check_writable(out), lambda: write_folder(out, NEW)):
        with pytest.raises(SecateurError, match="--force"):
            attempt()
    assert content(out) == OLD
    write_folder(out, NEW, force=True)
    assert content(out) == NEW
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["notes.txt", "a"])
def test_a_file_that_the_user_added_or_edited_survives(out, name):
    write_folder(out, OLD)
    (out / name).write_text("mine")
    with pytest.raises(SecateurError, match=f"holds {name}"):
        write_folder(out, NEW, force=True)
    assert content(out) == OLD | {name: "mine"}


def test_hopeless_places_are_refused_early(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for place, message in [("file", "is a file"), ("file/out", "not a writable"), (".", "current folder")]:
        with pytest.raises(SecateurError, match=message):
            check_writable(place, force=True)


def test_a_link_to_the_folder_stays_a_link(out, tmp_path):
    write_folder(out, OLD)
    (tmp_path / "link").symlink_to(out)
    write_folder(tmp_path / "link", NEW, force=True)
    assert content(out) == NEW


def test_single_files(out):
    write_file(out, "old", is_ours=is_ours)
    with pytest.raises(SecateurError, match="--force"):
        atomic.check_file(out, False, is_ours)
    write_file(out, "other", force=True, is_ours=is_ours)
    with pytest.raises(SecateurError, match="did not write"):
        write_file(out, "new", force=True, is_ours=is_ours)
    assert out.read_text() == "other"


def test_a_full_disk_damages_nothing(out, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = tmp_path / "file"
    write_folder(out, OLD)
    write_file(file, "old", is_ours=is_ours)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SecateurError, match="No space left"):
        write_folder(out, NEW, force=True)
    with pytest.raises(SecateurError, match="No space left"):
        write_file(file, "new", force=True, is_ours=is_ours)
    assert (content(out), file.read_text()) == (OLD, "old")
    assert set(tmp_path.iterdir()) == {out, file}


def killed_at(step, action):
    """Run `action` in a child that dies before its file operation number `step`, if it gets that far."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, _):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            action()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_leaves_a_whole_result(out):
    survivors = []
    for step in itertools.count():
        write_folder(out, OLD, force=True)
        assert list(out.parent.iterdir()) == [out]
        if not killed_at(step, lambda: write_folder(out, NEW, force=True)):
            break
        survivors.append(content(atomic.finished(out)))
    assert [survivor for survivor, _ in itertools.groupby(survivors)] == [OLD, NEW]


def test_one_of_several_rivals_wins(out):
    with ThreadPoolExecutor(4) as pool:
        runs = {name: pool.submit(write_folder, out, {"a": name, "b": name}) for name in "wxyz"}
    (winner,) = [name for name, run in runs.items() if run.exception() is None]
    assert content(out) == {"a": winner, "b": winner}
    assert all("--force" in str(run.exception()) for name, run in runs.items() if name != winner)


def test_other_ranks_write_nothing(out, monkeypatch):
    monkeypatch.setattr(atomic, "rank", lambda: 1)
    write_folder(out, OLD)
    write_file(out, "old", is_ours=is_ours)
    assert not list(out.parent.iterdir())


@contextmanager
def running(out, settings):
    with resumable(out) as folder:
        claim(folder, settings)
        yield folder


def interrupted(out, settings, files):
    with pytest.raises(KeyboardInterrupt), running(out, settings) as folder:  # noqa: PT012
        for name in files:
            (folder / name).touch()
        raise KeyboardInterrupt


def test_a_run_resumes_only_with_its_own_settings(out):
    settings = {"epochs": 3, "size": (8, 8), "data": out}
    interrupted(out, settings, ["checkpoint"])
    with (
        pytest.raises(SecateurError, match=r"\(epochs was 3, now 4\)"),
        running(out, settings | {"epochs": 4}),
    ):
        pass
    with running(out, settings) as folder:
        assert (folder / "checkpoint").exists()
    assert not list(out.parent.iterdir())


def test_a_run_without_checkpoints_leaves_nothing(out):
    interrupted(out, {"epochs": 3}, [])
    assert not list(out.parent.iterdir())


def test_a_second_run_is_locked_out(out):
    with running(out, {}) as folder:
        with pytest.raises(SecateurError, match="another run"), running(out, {}):
            pass
        assert folder.is_dir()


def test_a_folder_of_the_users_is_not_taken_for_a_run(out):
    folder = out.with_suffix(".partial")
    folder.mkdir()
    (folder / "notes").write_text("mine")
    with pytest.raises(SecateurError, match="not a Secateur run"), running(out, {}):
        pass
    assert content(folder) == {"notes": "mine"}
