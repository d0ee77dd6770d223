"""Keeps Python's cycle collector out of loading and planning.

Both make a great many small objects and no garbage cycles. The collections that those objects
would set off walk the caller's whole heap, and take a third of the time of a plan.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: list[None] = []


@contextmanager
def paused_collector() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    try:  # Ctrl-C may come just as `disable` returns
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.clear()


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not live on in a forked child."""
    if _pauses:
        gc.enable()
        _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
