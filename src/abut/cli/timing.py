"""Times rivals side by side."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from abut.cli import terminal

_ROUNDS = 5
_SETTLE_SECONDS = 0.05  # a runtime's idle threads spin for a while, at the next one's expense


def median_seconds(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Gives each call about `seconds`, in turns, so that a change in load falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in terminal.counted([*calls] * _ROUNDS, "Timing"):
        time.sleep(_SETTLE_SECONDS)
        calls[name]()  # wakes its threads and fills the caches
        start = time.perf_counter()
        deadline = start + seconds / _ROUNDS
        while start < deadline:
            calls[name]()
            end = time.perf_counter()
            times[name].append(end - start)
            start = end
    return {name: statistics.median(taken) for name, taken in times.items()}
