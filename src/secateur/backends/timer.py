"""The user's own timer, for a device that is not this machine."""

import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

from secateur.backends.timing import Latency, summary
from secateur.errors import SecateurError, first_line
from secateur.progress import track

Timer = Callable[[str], float] | str | os.PathLike[str] | Sequence[str]
"""A function of an ONNX file's path, or a command to which that is appended. It gives milliseconds."""

_ROUNDS_PER_SECOND = 2
"""A call is slow, and repeats the model by itself. So a longer timing makes only a few more."""


def name_of(timer: Timer) -> str:
    """For the report, which must hold no path, and no secret that is among a command's arguments."""
    return (
        getattr(timer, "__name__", type(timer).__name__) if callable(timer) else Path(_words(timer)[0]).name
    )


def benchmark_files(timer: Timer, files: Sequence[bytes], seconds: float, timeout: float) -> list[Latency]:
    with tempfile.TemporaryDirectory(prefix="secateur-") as folder:
        paths = [Path(folder, f"model-{place}.onnx") for place in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        rounds = track(range(max(1, round(_ROUNDS_PER_SECOND * seconds))), "Timing")
        columns = np.array([[_milliseconds(timer, str(x), timeout) for x in paths] for _ in rounds]).T / 1000
    return [summary(column, columns[0]) for column in columns]


def _milliseconds(timer: Timer, path: str, timeout: float) -> float:
    try:
        answer = _called(timer, path, timeout) if callable(timer) else _run(timer, path, timeout)
    except TimeoutError, subprocess.TimeoutExpired:
        raise SecateurError(f"the timer {name_of(timer)} gave no answer in {timeout:g} s") from None
    except Exception as error:
        raise SecateurError(f"the timer {name_of(timer)} failed: {first_line(error)}") from error
    try:
        if not isinstance(answer, bool) and 0 < float(answer) < math.inf:
            return float(answer)
    except TypeError, ValueError:
        pass
    raise SecateurError(
        f"the timer {name_of(timer)} must give a positive number of milliseconds, not {answer!r:.60}"
    )


def _called(timer: Callable[[str], float], path: str, timeout: float) -> Any:
    """A function cannot be stopped, so one that hangs is left behind in its own thread."""
    answer = Future[Any]()

    def call() -> None:
        try:
            answer.set_result(timer(path))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=call, daemon=True).start()
    return answer.result(timeout)


def _run(timer: Any, path: str, timeout: float) -> str:
    """The last line that the command prints."""
    # A pipe would stay open for as long as anything that the command had started, such as adb's server.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        done = subprocess.run(
            [*_words(timer), path], stdin=subprocess.DEVNULL, stdout=out, stderr=err, timeout=timeout
        )
        answer, complaint = (_last_line(stream) for stream in (out, err))
    if done.returncode:
        raise SecateurError(f"exit status {done.returncode}: {(complaint or answer)[:200]}")
    return answer.removesuffix("ms")


def _last_line(stream: Any) -> str:
    stream.seek(0)
    return stream.read().strip().rpartition("\n")[2]


def _words(command: Any) -> list[str]:
    if isinstance(command, os.PathLike):
        return [str(Path(command).absolute())]
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
    except (TypeError, ValueError) as error:
        raise SecateurError(f"measure must be a function or a command: {first_line(error)}") from error
    if not words:
        raise SecateurError("measure must be a function or a command, and is empty")
    return words
