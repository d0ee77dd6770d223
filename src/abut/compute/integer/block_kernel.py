"""Products on the CPU whose weights have a few bits each, and a scale for each block of terms.

Weights stay in the words that the file packs them in, and a tile unpacks them in its registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from abut.compute.dot.kernel import finish
from abut.compute.dot.patch import Rectangle
from abut.compute.map.functions import FUNCTIONS
from abut.compute.product.tile import LINE, Panels, Sums, row_tiles
from abut.compute.strips import ChainForm
from abut.lang import (
    F32,
    I8,
    I32,
    Builder,
    Cpu,
    Expr,
    Pointer,
    Type,
    dot,
    fma,
    kernel,
    maximum,
    minimum,
    select,
)

_UNROLLED_TERMS = 32
_AHEAD = 1024  # words to prefetch ahead, since each weight is read once and is in no cache


class Blocks(NamedTuple):
    bits: int
    size: int
    operand: Type | None  # of a dot instruction, if activations may be rounded to bytes
    scale: Type
    zero: Type | None  # of the zero points; without them, each is the middle of the range

    @property
    def words(self) -> int:
        return self.size * self.bits // 32

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def pitch(self) -> int:
        """The words for a block of activations. Bytes are followed by a scale and a sum."""
        return self.size // 4 + 2 if self.operand else self.size

    @property
    def flip(self) -> int:
        """What is taken off each weight, for a dot product of signed bytes."""
        return 128 * (self.operand == I8 and self.bits == 8)


@kernel
def multiply_blocks(k: Builder, blocks: Blocks, panels: Panels, after: ChainForm) -> None:
    """Views are (1, 1, row, 1, column). Weights are (panel, block, word, lane)."""
    cpu, target = Cpu(k), k.writes("target", after.result.stored)
    sums, staged = cpu.scratch(F32), cpu.scratch(F32) + k.size("staged_start")
    count, zero = k.size("blocks"), k.constant(0, k.size("rows").type)
    for index, panel in k.tasks(2):
        top, first_output = index * k.size("rows"), panel * panels.width
        rows = minimum(k.size("rows"), target.extent(2) - top)
        with k.when(cpu.memo()[0].differs(index)):
            cpu.memo()[0] = index
            for row in k.range(rows):
                for block in k.range(count):
                    values = k.reads("source").at(0, 0, top + row) + block * blocks.size
                    place = staged + (block * k.size("rows") + row) * blocks.pitch
                    _stage(blocks, values, place, panels.lanes)
        for vectors, masked in panels.shapes(k, target.extent(4) - first_output):
            width = vectors * panels.lanes
            for first, height in row_tiles(k, rows, _heights(panels.most_rows)):
                totals = Sums(k, height, vectors, panels.lanes)
                for block in k.range(count):
                    start = staged + (block * k.size("rows") + first) * blocks.pitch
                    own = [start + row * blocks.pitch for row in range(height)]
                    add = _add_bytes if blocks.operand else _add_floats
                    add(k, blocks, totals, own, first_output * count + block * width)
                totals.store(sums + first * width, width)
            block_of_rows = Rectangle(zero, zero, top, zero, zero + 1, rows)
            finish(k, after, block_of_rows, sums, rows, first_output, vectors, panels, masked)


def _stage(blocks: Blocks, values: Pointer, place: Pointer, lanes: int) -> None:
    """Bytes lie in the order in which a tile unpacks the weights: each word's phases in turn."""
    lanes = max(lanes, 32 // blocks.bits)
    vectors = {start: values.load(start, lanes) for start in range(0, blocks.size, lanes)}
    if not blocks.operand:
        for start, vector in vectors.items():
            place.store(start, vector)
        return
    # Magnitudes are compared as integers. NaN is then the largest, and so reaches the result.
    first, *others = (vector.bitcast(I32) & 0x7FFF_FFFF for vector in vectors.values())
    for other in others:
        first = maximum(first, other)
    largest, phases = first.fold(maximum).bitcast(F32), 8 // blocks.bits
    factor = select(largest > 1e-30, 127.0 / largest, 0.0)
    order = [
        n // (4 * phases) * 4 * phases + n % 4 * phases + n // 4 % phases for n in range(lanes)
    ]
    total: Expr | int = 0
    for start, vector in vectors.items():
        whole = FUNCTIONS["nearest"](vector * factor)
        place.reinterpret(I8).store(start, whole.cast(I8).shuffle(order))
        total = whole + total
    assert isinstance(total, Expr)
    place[blocks.size // 4] = largest * (1 / 127)
    total = total.fold(Expr.__add__) * (-1 if blocks.zero else blocks.flip - blocks.middle)
    place.reinterpret(I32)[blocks.size // 4 + 1] = total


def _parameters(k: Builder, name: str, type: Type, totals: Sums, start: Expr) -> list[Expr]:
    table = k.reads(name, type).pointer + start
    loads = (table.load(n * totals.lanes, totals.lanes) for n in range(totals.vectors))
    return [vector.cast(F32) for vector in loads]


def _words(
    k: Builder, blocks: Blocks, totals: Sums, start: Expr
) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each row of a block's words: the number of its first term, and its vectors."""
    weights, width = k.reads("weights", I32).pointer, totals.vectors * totals.lanes
    unroll = min(blocks.words, _UNROLLED_TERMS * blocks.bits // 32) if blocks.operand else 1
    for first in k.range(0, blocks.words, unroll):
        for word in (first + extra for extra in range(unroll)):
            row = weights + start * blocks.words + word * width
            for line in range(0, width, LINE):
                Cpu(k).prefetch(row + (_AHEAD + line))
            vectors = [row.load(n * totals.lanes, totals.lanes) for n in range(totals.vectors)]
            yield word * (32 // blocks.bits), vectors


def _add_floats(k: Builder, blocks: Blocks, totals: Sums, rows: list[Pointer], start: Expr) -> None:
    scales = _parameters(k, "scales", blocks.scale, totals, start)
    zeros = _parameters(k, "zeros", blocks.zero, totals, start) if blocks.zero else []
    offsets = [-scale * (zeros[n] if zeros else blocks.middle) for n, scale in enumerate(scales)]
    for term, words in _words(k, blocks, totals, start):
        for part in range(32 // blocks.bits):
            fields = ((word >> part * blocks.bits) & (1 << blocks.bits) - 1 for word in words)
            reals = list(map(fma, (field.cast(F32) for field in fields), scales, offsets))
            for row, own in zip(rows, totals.rows, strict=True):
                element = row[term + part].splat(totals.lanes)
                for real, total in zip(reals, own, strict=True):
                    total.value = fma(element, real, total.value)


def _add_bytes(k: Builder, blocks: Blocks, totals: Sums, rows: list[Pointer], start: Expr) -> None:
    """Weights are the unsigned operand, and sums start with what their zero point takes off."""
    assert blocks.operand
    lanes, end, mask = totals.lanes, blocks.size // 4, 0x0101_0101 * ((1 << blocks.bits) - 1)
    words_of = [row.reinterpret(I32) for row in rows]
    starts = [k.constant(0, I32) if blocks.zero else row[end + 1] for row in words_of]
    sums = [[k.variable(first.splat(lanes)) for _ in range(totals.vectors)] for first in starts]
    for term, words in _words(k, blocks, totals, start):
        for phase in range(8 // blocks.bits):
            fields = [
                ((x >> phase * blocks.bits) & mask) ^ 0x0101_0101 * blocks.flip for x in words
            ]
            for row, own in zip(words_of, sums, strict=True):
                terms = row[(term >> 2) + phase].splat(lanes)
                for field, total in zip(fields, own, strict=True):
                    total.value = dot(field, terms, total.value, blocks.operand)
    scales = _parameters(k, "scales", blocks.scale, totals, start)
    zeros = _parameters(k, "zeros", blocks.zero, totals, start) if blocks.zero else []
    for row, own, wholes in zip(rows, totals.rows, sums, strict=True):
        for number, (total, whole) in enumerate(zip(own, wholes, strict=True)):
            value = whole.value.cast(F32)
            if zeros:
                value = fma(
                    zeros[number] - blocks.flip, row.reinterpret(I32)[end + 1].cast(F32), value
                )
            total.value = fma(value * row[end], scales[number], total.value)


def _heights(tallest: int) -> list[int]:
    return sorted({tallest, (2 * tallest + 2) // 3, (tallest + 2) // 3, 1}, reverse=True)
