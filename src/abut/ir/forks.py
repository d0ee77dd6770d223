"""Work that a fork waits for, since a child could not finish it: an import, or a compilation."""

from __future__ import annotations

import importlib
import os
import threading
from typing import Any

fork_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock.release,
    )


def imported(module: str) -> Any:
    """Imports a slow module when it is first needed. A fork waits until that is done."""
    with fork_lock:
        return importlib.import_module(module)
