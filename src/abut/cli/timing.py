"""Times rivals side by side."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from abut.cli import terminal

_Sample = TypeVar("_Sample")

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


def stream_seconds(
    calls: Mapping[str, Callable[[_Sample], object]], draw: Callable[[], _Sample], seconds: float
) -> dict[str, list[float]]:
    """The time of each call on ever new samples. The first rival's `seconds` decide how many."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    samples: list[_Sample] = []
    for name in terminal.counted([*calls] * _ROUNDS, "Timing"):
        if leads := name == next(iter(calls)):
            samples = samples[-1:] or [draw()]
        time.sleep(_SETTLE_SECONDS)
        calls[name](samples[0])  # wakes its threads
        deadline = time.perf_counter() + seconds / _ROUNDS
        for number in itertools.count(1):
            if leads and (number == 1 or time.perf_counter() < deadline):
                samples.append(draw())
            if number == len(samples):
                break
            start = time.perf_counter()
            calls[name](samples[number])
            times[name].append(time.perf_counter() - start)
    return times
