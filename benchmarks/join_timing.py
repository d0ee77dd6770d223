"""How the join benchmarks take their times, and the plain copy that bounds them."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable

import numpy as np

import abut
from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Place
from abut.ir.step import Step
from abut.ir.view import View, aligned_bytes
from abut.lang import U8, Builder, Cpu, kernel, minimum

BACKEND = CpuBackend()
TURNS = 5


def median_times(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """In microseconds: the median of all the calls, which are made in interleaved turns."""
    times: dict[str, list[int]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * TURNS:
        time.sleep(0.01)  # the previous call's threads are still spinning, and would hold a core
        call()
        deadline = time.perf_counter() + seconds / TURNS
        while True:
            start = time.perf_counter_ns()
            call()
            times[name].append(time.perf_counter_ns() - start)
            if time.perf_counter() > deadline:
                break
    return {name: statistics.median(found) / 1000 for name, found in times.items()}


def kept_times(calls: dict[str, Callable[[], object]], nbytes: int) -> dict[str, float]:
    """The median turn's mean while results stay alive, since one huge page can serve several."""
    count = min(max((64 << 20) // nbytes, 1), 1000)
    means: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * TURNS:
        abut.release_memory()
        ctypes.CDLL(None).malloc_trim(0)  # or the peers would reuse the previous turn's pages
        time.sleep(0.01)
        start = time.perf_counter()
        kept = [call() for _ in range(count)]
        means[name].append((time.perf_counter() - start) / len(kept) * 1e6)
        del kept
    return {name: statistics.median(found) for name, found in means.items()}


@kernel
def plain_copy(k: Builder) -> None:
    """The C library's memcpy, on one share of the bytes."""
    source, target, cpu = k.reads("source", U8), k.writes("target", U8), Cpu(k)
    share = (source.extent(0) // k.grid(0) + 64) & -64
    for (index,) in k.tasks(1):
        start = minimum(index * share, source.extent(0))
        ends = (cpu.address(one.pointer + start) for one in (target, source))
        cpu.call("memcpy", *ends, minimum(share, source.extent(0) - start))


def copy_call(nbytes: int) -> Callable[[], object]:
    """A copy between warm, aligned buffers, on every thread."""
    buffers = [aligned_bytes(nbytes), aligned_bytes(nbytes)]
    buffers[0][:] = 1
    source, target = (View.dense((nbytes,), np.dtype("u1")) for _ in buffers)
    arguments = {"source": source, "target": target}
    step = Step(plain_copy(), (BACKEND.target.threads,), arguments, traffic=2 * nbytes)
    program = BACKEND.prepare([step], {source.buffer: Place(0), target.buffer: Place(1)})
    bases = np.array([0, *(one.ctypes.data for one in buffers)])
    address = bases.ctypes.data
    return lambda alive=(buffers, bases): program.launch(address)
