"""Figures and names, as people read them."""

import json
import re
from typing import Any

_OUTSIDE_FOLDERS = re.compile(
    r"(^|[=:])(?:(?:~\w*|\.\.)?/(?:.*/(?=.))?|(?:[A-Za-z]:[\\/]|\\\\|\.\.\\)(?:.*[\\/](?=.))?)"
)


def without_folders(text: str) -> str:
    """A path from outside the working folder, alone or after `flag=` or `hf:`, keeps only its last name."""
    return _OUTSIDE_FOLDERS.sub(r"\1", text, count=1)


def as_json(report: Any) -> str:
    return json.dumps(report, indent=1, default=lambda value: value.tolist())


def printable(text: str) -> str:
    """Control codes, and the bytes of a file name that is not Unicode, become escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def count(number: float) -> str:
    return _scaled(number, ("", "K", "M", "G", "T"))


def size(byte_count: float) -> str:
    return _scaled(byte_count, (" B", " kB", " MB", " GB", " TB"))


def rounded(number: float) -> str:
    """Three significant figures, or all the digits of a larger number."""
    return f"{number:,.0f}" if abs(number) >= 99.95 else f"{number:#.3g}"


def change(before: float, after: float) -> str:
    return f"{after / before - 1:+.1%}" if before else ""


def _scaled(number: float, units: tuple[str, ...]) -> str:
    power = sum(number >= 999.5 * 1000**step for step in range(len(units) - 1))
    return f"{rounded(number / 1000**power) if power else round(number)}{units[power]}"


def numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{index}" if index else stem for index in range(count)]
