"""What surrounds every command: the processes, progress, warnings, errors and the printed result."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

from secateur import distributed
from secateur.cli.display import display_on
from secateur.errors import SecateurError
from secateur.progress import shown_by
from secateur.report.table import UNWRAPPED_WIDTH, Table, show
from secateur.wording import as_json, printable, without_folders

_INTERRUPTED = 130
_TIME_TO_BE_STOPPED = 5


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    device: str | None

    def __str__(self) -> str:
        """A timer's command is left out, since it may hold paths, hosts or passwords."""
        words = list(map(without_folders, self.arguments))
        for place, (before, word) in enumerate(pairwise(["", *self.arguments])):
            if before == "--measure" or word.startswith("--measure="):
                words[place] = "COMMAND" if before == "--measure" else "--measure=COMMAND"
        return shlex.join(["secateur", *words])


@dataclass(frozen=True)
class Answer:
    """What a command prints: one or the other."""

    json: Any
    tables: list[Table]


invocation: ContextVar[Invocation] = ContextVar("invocation")


def run(work: Callable[[], Answer], invoked: Invocation, wants_json: bool) -> int:
    """The exit status."""
    invocation.set(invoked)
    is_first = os.environ.get("RANK", "0") == "0"
    try:
        # A model's own code may print, and must not spoil the JSON.
        with _processes(invoked.device), _talking(is_first), redirect_stdout(sys.stderr):
            answer = work()
    except SecateurError as error:
        if not is_first:
            time.sleep(_TIME_TO_BE_STOPPED)  # by torchrun, if the first process has the same to say
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if is_first:
            print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    if is_first and wants_json:
        print(as_json(answer.json))
    elif is_first:
        show(answer.tables, Console(width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH))
    return 0


@contextmanager
def _processes(device: str | None) -> Iterator[None]:
    """Under torchrun, join the other processes, each on its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield
        return
    on_gpu = (device or "auto").startswith(("auto", "cuda")) and torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(_own_gpu(device))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    yield
    distributed.leave()


def _own_gpu(device: str | None) -> int:
    processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    named = (device or "").partition(":")[2]
    if named and processes > 1:
        raise SecateurError(
            f"--device {device} would put {processes} processes on one GPU; give --device cuda"
        )
    if processes > gpus:
        raise SecateurError(
            f"{processes} processes cannot share {gpus} GPU(s); start fewer, or give --device cpu"
        )
    if named and not (named.isdecimal() and int(named) < gpus):
        raise SecateurError(f"cannot use the device {device}: there are {gpus} GPU(s)")
    return int(named or os.environ.get("LOCAL_RANK", "0"))


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            print(f"warning: {printable(message)}", file=sys.stderr)


@contextmanager
def _talking(aloud: bool) -> Iterator[None]:
    if not aloud:
        yield
        return
    logger, handler = logging.getLogger("secateur"), _Warnings()
    logger.addHandler(handler)
    try:
        with display_on(sys.stderr) as display, shown_by(display):
            yield
    finally:
        logger.removeHandler(handler)


def signed(report: Mapping[str, Any]) -> dict[str, Any]:
    return {**report, "command": str(invocation.get())}


def saved_in(folder: Path | None, tables: list[Table]) -> list[Table]:
    if folder is None:
        return tables
    *others, last = tables
    return [*others, replace(last, notes=[*last.notes, f"Saved. The report is {folder / 'report.html'}"])]
