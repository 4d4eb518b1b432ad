"""Interruptions, and outputs that are never damaged."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from secateur import storage
from secateur.train import Checkpoints


@pytest.fixture
def commands(nets, own, colours, quickly):
    shutil.copytree(colours, "data")
    common = ["--data", "data", "--epochs", 3, "--training", "batch_size=16"]
    return {
        "train": ["train", f"{nets}:Net", *common],
        "auto": ["prune", *own, *quickly, *common],
        "adaptive": ["prune", *own, *quickly, *common, "--method", "adaptive", "--set", "repair=false"],
    }


@pytest.fixture(autouse=True)
def _in_an_empty_folder(secateur, monkeypatch):
    monkeypatch.setattr(Checkpoints, "due", True)


def counted(secateur, monkeypatch, *arguments):
    """The number of training steps that a command takes."""
    monkeypatch.setenv("STEPS", "0")
    ran = secateur(*arguments)
    assert ran.status == 0, ran.err
    return int(os.environ["STEPS"])


def interrupt(secateur, monkeypatch, arguments, name, step):
    with monkeypatch.context() as patch:
        for variable, value in {"STEPS": "0", "SIGNAL": name, "SIGNAL_AT": str(step)}.items():
            patch.setenv(variable, value)
        if name == "SIGINT":
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            ran = secateur(*arguments)
            signal.signal(signal.SIGINT, previous)
            assert (ran.status, ran.err.splitlines()[-1]) == (130, "interrupted")
        else:
            killed = subprocess.run(
                [sys.executable, "-m", "secateur", *map(str, arguments)], capture_output=True
            )
            assert killed.returncode == -signal.SIGKILL, killed.stderr


@pytest.mark.parametrize(
    ("command", "name", "share"),
    [
        ("train", "SIGKILL", 0.5),
        ("train", "SIGINT", 0.9),
        ("auto", "SIGINT", 0.5),
        ("adaptive", "SIGKILL", 0.5),
        ("adaptive", "SIGINT", 0.95),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(secateur, monkeypatch, commands, command, name, share):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    steps = counted(secateur, monkeypatch, *commands[command], "--out", "whole")
    arguments = [*commands[command], "--out", "broken"]
    interrupt(secateur, monkeypatch, arguments, name, int(share * steps))
    assert not Path("broken").exists()
    assert counted(secateur, monkeypatch, *arguments) < 0.8 * steps
    for file in ("weights.safetensors", "plan.json"):
        assert Path("broken", file).read_bytes() == Path("whole", file).read_bytes()
    assert sorted(path.name for path in Path().iterdir()) == ["broken", "data", "whole"]


@pytest.mark.parametrize("command", ["train", "auto"])
def test_other_settings_or_data_do_not_resume(secateur, monkeypatch, commands, command):
    arguments = [*commands[command], "--out", "a"]
    interrupt(secateur, monkeypatch, arguments, "SIGINT", 8)
    assert "seed was 0, now 1" in secateur(*arguments, "--seed", 1).error
    Path("data/train/red/00.png").rename("aside.png")
    assert "data was" in secateur(*arguments, "--force").error
    Path("aside.png").rename("data/train/red/00.png")
    assert secateur(*arguments).status == 0


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_force_replaces_only_what_secateur_wrote(secateur, commands):
    train = [*commands["train"], "--out", "a"]
    secateur(*train)
    first = contents("a")
    assert "--force" in secateur(*train, "--seed", 1).error
    assert contents("a") == first
    assert secateur(*train, "--seed", 1, "--force").status == 0
    assert contents("a")["weights.safetensors"] != first["weights.safetensors"]
    Path("a/notes.txt").write_text("mine")
    assert "notes.txt" in secateur(*train, "--force").error
    assert Path("a/notes.txt").read_text() == "mine"


def test_a_full_disk_spares_the_result_and_the_training(secateur, monkeypatch, commands):
    train = [*commands["train"], "--out", "a", "--force"]
    secateur(*train)
    first, write = contents("a"), storage.atomic._write

    def short_of_room(path, content):
        if path.name == "weights.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage.atomic, "_write", short_of_room)
        assert "No space left" in secateur(*train, "--seed", 1).error
    assert contents("a") == first
    assert counted(secateur, monkeypatch, *train, "--seed", 1) == 0


def test_a_second_run_into_the_same_folder_is_refused(secateur, commands):
    with storage.resumable("a"):
        assert "another run" in secateur(*commands["auto"], "--out", "a").error
