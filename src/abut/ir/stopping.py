"""How another thread ends a run. Ctrl-C reaches only the main one."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# A function that raises once the run in this context is to end.
watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


def checkpoint() -> None:
    """Called about every 100 ms of a run on the CPU, and before each step that the host drives."""
    if (watch := watcher.get()) is not None:
        watch()
