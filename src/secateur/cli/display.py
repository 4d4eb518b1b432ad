"""Progress with the time remaining: bars on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from secateur.progress import Display
from secateur.wording import printable

SECONDS_BEFORE_A_LINE = 3.0
_SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def display_on(stream: TextIO) -> Iterator[Display]:
    if not stream.isatty():
        yield partial(_lines, stream)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        TimeElapsedColumn(),
        BarColumn(),
        TaskProgressColumn("{task.completed}/{task.total}"),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(file=stream), transient=True, refresh_per_second=4) as bars:
        bars.add_task("Working", total=None)  # a sign of life between the steps
        yield partial(_bar, bars)


def _bar(bars: Progress, items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    task = bars.add_task(printable(description), total=total)
    try:
        for item in items:
            yield item
            bars.advance(task)
    finally:
        bars.remove_task(task)


def _lines(stream: TextIO, items: Iterable[Any], description: str, total: int) -> Iterator[Any]:
    started, due = time.monotonic(), SECONDS_BEFORE_A_LINE
    for done, item in enumerate(items, 1):
        yield item
        if (elapsed := time.monotonic() - started) >= due and done < total:
            left = timedelta(seconds=round(elapsed * (total - done) / done))
            print(f"{printable(description)}: {done}/{total}, {left} left", file=stream, flush=True)
            due = elapsed + _SECONDS_BETWEEN_LINES
