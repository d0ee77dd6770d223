"""Locks that survive a fork, whose child has none of the other threads that may hold them."""

from __future__ import annotations

import importlib
import os
import threading
import weakref
from typing import Any


class Locked:
    """An object whose calls take turns. A forked child gets a free lock.

    So the object must be whole at each point where a call can be cut short, as for Ctrl-C.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locked.add(self)


def _after_fork() -> None:
    fork_lock.release()
    for one in _locked:
        one._lock = threading.Lock()


_locked = weakref.WeakSet[Locked]()
# A fork waits for work that a child could not finish: an import, or a compilation.
fork_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=_after_fork,
    )


def imported(module: str) -> Any:
    """Imports a slow module when it is first needed. A fork waits until that is done."""
    with fork_lock:
        return importlib.import_module(module)
