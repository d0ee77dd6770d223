"""The `abut` command."""

from __future__ import annotations

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from abut.cli import terminal
from abut.cli.commands import app
from abut.ir.errors import Error

# The root of the parser's errors, whose name and module differ between versions of typer.
_UsageError: Any = [x for x in typer.BadParameter.__mro__ if hasattr(x, "format_message")][-1]


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status. Whatever the user can mend is one line on standard error."""
    atexit.register(gc.freeze)  # collecting a model's objects at exit takes a tenth of a command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a name's letters
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.note(f"warning: {message}")
        try:
            return int(app(arguments, prog_name="abut", standalone_mode=False) or 0)
        except _UsageError as error:
            terminal.note(f"error: {error.format_message()}")
            return int(error.exit_code)
        except (Error, OSError, MemoryError) as error:
            terminal.note(f"error: {error}")
            return 1
