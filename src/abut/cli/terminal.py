"""All that the command prints. Names come from users' files, so no text is ever interpreted."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import rich.progress
from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Item = TypeVar("Item")

_PIPE_WIDTH = 1000  # lines that go to a file or a program are not folded
# Control codes, line separators, changes of direction, and a file name's undecodable bytes.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise drive the terminal or start a line."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    """One line on standard error, which leaves standard output to the results."""
    _console(stderr=True).print(Text(f"abut: {printable(text)}"), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with ">" makes its column align right."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold")
        for name in headings
    ]
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(drawn)


def working(what: str) -> AbstractContextManager[object]:
    """Shows a spinner, if standard error is a terminal."""
    return _console(stderr=True).status(Text(printable(what)))


def counted(items: Sequence[Item], what: str) -> Iterable[Item]:
    """Shows a bar, if standard error is a terminal. It has no thread to disturb a timing."""
    if not (console := _console(stderr=True)).is_terminal:
        return items
    return rich.progress.track(items, what, auto_refresh=False, console=console, transient=True)


def size(nbytes: int) -> str:
    return filesize.decimal(nbytes)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console
