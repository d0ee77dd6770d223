"""Measures the two limits of a device that make its roofline."""

from __future__ import annotations

from typing import NamedTuple

from abut.backends.interface import Backend, Place
from abut.compute.lowering import lower, new_context
from abut.compute.packing import PackedWeights
from abut.ir.control import Block, leaves
from abut.ir.operations import Chain, MapReduce, Operation
from abut.ir.spec import FLOAT32
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import Builder, fma, kernel

CHAINS = 12  # enough independent sums to hide the latency, few enough for sixteen registers


@kernel
def multiply_add(k: Builder, lanes: int) -> None:
    """Does nothing but multiply and add."""
    values = k.writes("values")
    for (task,) in k.tasks(1):
        row = values.at(task)
        sums = [k.variable(row.load(chain * lanes, lanes)) for chain in range(CHAINS)]
        factor = row.load(0, lanes)
        for _ in k.range(k.size("rounds")):
            for total in sums:
                total.value = fma(total.value, factor, factor)
        for chain, total in enumerate(sums):
            row.store(chain * lanes, total.value)


class Peaks(NamedTuple):
    flops: float
    bytes_per_second: float  # read plus written; on a CPU, in its last level of cache


def measure_peaks(backend: Backend) -> Peaks:
    device = backend.target
    tasks, rounds = (64 * device.threads, 4096) if device.is_cpu else (4096 * device.threads, 256)
    elements = max(device.shared_cache // 32, tasks * CHAINS * device.lanes)
    source, target = (View.dense((elements,), FLOAT32) for _ in range(2))
    clear = Chain.of(lambda x: x.like(0))
    copies: Block[Operation] = [
        MapReduce(target=target, source=source, before=clear),
        MapReduce(target=source, source=target),
    ]
    rows = target.restride((tasks, CHAINS * device.lanes), (4 * CHAINS * device.lanes, 4))
    flops = 2 * rows.size * rounds
    multiply = Step(
        multiply_add(device.lanes), (tasks,), {"values": rows, "rounds": rounds}, flops=flops
    )
    steps = [*leaves(lower(new_context(device, PackedWeights()), copies)), multiply]
    program = backend.prepare(steps, {source.buffer: Place(0), target.buffer: Place(1)})
    memories = [backend.allocate(source.nbytes) for _ in range(2)]
    timings = zip(*(program.time(memories) for _ in range(20)), strict=True)
    _, copying, multiplying = (min(one).seconds for one in timings)
    return Peaks(flops / multiplying, 2 * source.nbytes / copying)
