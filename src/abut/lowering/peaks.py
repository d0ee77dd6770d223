"""Measures the two limits of a device that make its roofline."""

from __future__ import annotations

from typing import NamedTuple

from abut.backends.interface import Backend, Place
from abut.core.formula import Formula, apply
from abut.core.operations import Chain, Sweep
from abut.core.spec import FLOAT32
from abut.core.step import Step
from abut.core.view import View
from abut.kernels.peaks import CHAINS, multiply_add
from abut.lowering.operations import lower


class Peaks(NamedTuple):
    flops: float
    bytes_per_second: float  # read plus written; on a CPU, in its last level of cache


def measure_peaks(backend: Backend) -> Peaks:
    device = backend.target
    tasks, rounds = (64 * device.threads, 4096) if device.is_cpu else (4096 * device.threads, 256)
    elements = max(device.shared_cache // 32, tasks * CHAINS * device.lanes)
    source, target = (View.dense((elements,), FLOAT32) for _ in range(2))
    clear = Chain(Formula.of(lambda x: apply("same", 0), 1))
    copies = [
        Sweep(target=target, source=source, before=clear),
        Sweep(target=source, source=target),
    ]
    rows = target.restride((tasks, CHAINS * device.lanes), (4 * CHAINS * device.lanes, 4))
    flops = 2 * rows.size * rounds
    multiply = Step(
        multiply_add(device.lanes), (tasks,), {"values": rows, "rounds": rounds}, flops=flops
    )
    steps = [*lower(copies, device, {}), multiply]
    program = backend.prepare(steps, {source.buffer: Place(0), target.buffer: Place(1)})
    memories = [backend.allocate(source.nbytes) for _ in range(2)]
    _, copying, multiplying = map(
        min, zip(*(program.time(memories) for _ in range(20)), strict=True)
    )
    return Peaks(flops / multiplying, 2 * source.nbytes / copying)
