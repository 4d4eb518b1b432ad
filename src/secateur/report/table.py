"""A table of text, which the terminal, a notebook and the pages all show."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import rich.table
from rich.console import Console, RenderableType
from rich.text import Text

from secateur.report.templating import render
from secateur.wording import printable

UNWRAPPED_WIDTH = 10_000

_FIGURE = re.compile(r"([-+]?\d.*)?")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    @cached_property
    def numeric(self) -> list[bool]:
        """Whether each is a named column of figures. The first names the rows."""
        return [
            bool(n and name) and all(_FIGURE.fullmatch(row[n]) for row in self.rows)
            for n, name in enumerate(self.columns)
        ]

    def __rich_console__(self, *_: object) -> Iterator[RenderableType]:
        grid = rich.table.Table(box=None, pad_edge=False, header_style="dim", show_header=any(self.columns))
        for name, is_numeric in zip(self.columns, self.numeric, strict=True):
            grid.add_column(plain(name), justify="right" if is_numeric else "left", overflow="fold")
        for row in self.rows:
            grid.add_row(*map(plain, row))
        yield plain(self.title, "bold")
        yield grid
        yield from (plain(note, "dim") for note in self.notes)


class Tabulated(ABC):
    """Something that prints as tables."""

    @abstractmethod
    def tables(self) -> list[Table]: ...

    def __repr__(self) -> str:
        text = io.StringIO()
        show(self.tables(), Console(file=text, width=UNWRAPPED_WIDTH, color_system=None, force_jupyter=False))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return render("notebook.html", tables=self.tables())


def show(tables: Sequence[Table], console: Console) -> None:
    for index, table in enumerate(tables):
        console.line(index > 0)
        console.print(table)


def plain(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's control codes have any effect in it."""
    return Text(printable(text), style)
