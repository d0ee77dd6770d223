"""Running totals, each added up in the order of its axis."""

from __future__ import annotations

from abut.compute.map.functions import FUNCTIONS
from abut.compute.map.kernel import neutral
from abut.compute.strips import Access, strips
from abut.lang import Builder, kernel, minimum


@kernel
def scan(
    k: Builder, rank: int, lanes: int, access: Access, reduction: str, is_exclusive: bool
) -> None:
    """Views have `rank` outer axes, the axis of the totals, and the one that the lanes follow."""
    source, target = k.reads("source", access.type), k.writes("target", access.type)
    for *outer, part in k.tasks(rank + 1):
        start = part * k.size("span")
        stop = minimum(start + k.size("span"), source.extent(rank + 1))
        for strip in strips(k, start, stop, lanes, lanes > 1):
            total = k.variable(neutral(reduction, access.type), access.type.vector(lanes))
            for index in k.range(source.extent(rank)):
                value = strip.load_as(source.at(*outer, index), access, source, rank + 1)
                earlier = total.value
                total.value = FUNCTIONS[reduction](earlier, value)
                strip.store(target.at(*outer, index), earlier if is_exclusive else total.value)
