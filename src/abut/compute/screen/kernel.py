"""Looks for NaN, infinity, and markers of missing data such as -9999."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from abut.compute.strips import Access, ChainForm, KernelChain, row_at, strips
from abut.lang import I32, INDEX, Builder, Cpu, Expr, kernel, maximum, minimum, select

# Magnitudes are compared as bits, so NaN is above infinity and a ratio becomes a difference.
_OCTAVE, _INFINITY = 1 << 23, 0x7F80_0000
# Winograd's error is about 4e-7 of a patch's largest value, which up to here stays near 1e-4.
_HARMLESS = int.from_bytes(struct.pack(">f", 256.0))
_PAST_THE_END = 1 << 40


@kernel
def screen(k: Builder, rank: int, lanes: int, spacing: str, before: ChainForm) -> None:
    """A task takes `rows` rows by `span` columns of the last two axes.

    A large value is harmless among others of its order, as in a 16-bit photograph. So the alarm is
    for a task in which few values come near the largest, beside those that lie far below it.
    """
    source, access = k.reads("source", before.passing), Access(before.passing, spacing)
    prologue = KernelChain(k, "before", before, rank + 1)
    for *outer, band, part in k.tasks(rank + 2):
        top, start = band * k.size("rows"), part * k.size("span")
        bottom = minimum(top + k.size("rows"), source.extent(rank))
        stop = minimum(start + k.size("span"), source.extent(rank + 1))

        def sizes() -> Iterator[tuple[Expr, Expr | None]]:
            for row in k.range(top, bottom):
                for strip in strips(k, start, stop, lanes, is_ragged=True):
                    value = strip.load_as(source.at(*outer, row), access, source, rank + 1)
                    value = prologue.on(strip)(value, row_at(*outer, row))
                    yield value.bitcast(I32) & 0x7FFF_FFFF, strip.mask

        peaks, balance = (k.variable(0, I32.vector(lanes)) for _ in range(2))
        for size, _ in sizes():
            peaks.value = maximum(peaks.value, size)
        peak = peaks.value.fold(maximum)
        with k.when(peak > _HARMLESS):
            for size, mask in sizes():
                is_near = (size < peak) & (size >= peak - 5 * _OCTAVE)
                is_far = size < peak - 7 * _OCTAVE
                is_far = is_far if mask is None else is_far & mask
                balance.value += select(is_far, -8, is_near.cast(I32))
            with k.when((peak >= _INFINITY) | (balance.value.fold(Expr.__add__) <= 0)):
                k.writes("alarm", I32).pointer[0] = 1


@kernel
def end_on_alarm(k: Builder) -> None:
    """For a CPU, whose scheduler skips as many steps as a kernel says."""
    is_quiet = k.reads("alarm", I32).pointer[0].equals(0)
    Cpu(k).finish(select(is_quiet, 0, k.constant(_PAST_THE_END, INDEX)))
