"""A kernel that does nothing but multiply and add, to find how fast a device can."""

from __future__ import annotations

from abut.lang import Builder, fma, kernel

CHAINS = 12  # enough independent sums to hide the latency, few enough for sixteen registers


@kernel
def multiply_add(k: Builder, lanes: int) -> None:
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
