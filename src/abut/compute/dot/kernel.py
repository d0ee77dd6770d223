"""Convolution and matrix products on the CPU, of operands that are packed in words.

A task multiplies one block of pixels by one panel of weights. Its sums wait in scratch, so that the
epilogue is one short loop, which narrows several vectors at a time.
"""

from __future__ import annotations

from typing import NamedTuple

from abut.compute.dot.instruction import Dot
from abut.compute.dot.patch import Rectangle, Staged, StagedForm
from abut.compute.product.tile import LINE, Panels, WeightPrefetcher, row_tiles
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at, windows
from abut.lang import (
    FRAGMENT_ROWS,
    FRAGMENT_WORDS,
    I32,
    INDEX,
    Builder,
    Cpu,
    Expr,
    Fragment,
    Pointer,
    Type,
    dot,
    kernel,
    minimum,
    type_of,
)

TILE_HEIGHTS = 4
OVERHANG = 2 * FRAGMENT_ROWS  # pixels past a block's end, that a tile may read and add up
_ADDRESSES = 8  # made at a time


class Loop(NamedTuple):
    """Over the words of a run."""

    operand: Type
    unrolled: int  # all of them, or else 0
    prefetches: bool  # the next panel


@kernel
def convolve_words(
    k: Builder,
    instruction: Dot,
    panels: Panels,
    loop: Loop,
    staging: StagedForm | None,
    after: ChainForm,
) -> None:
    """Views are (image, y, x, group, channel); weights are (group, panel, run, word, lane).

    Without `staging` there is no window, and pixels are read where they lie. Scratch holds the
    sums, the offset of each run of terms, the address of each pixel, and the patch.
    """
    cpu, operand = Cpu(k), type_of(instruction.operand)
    target, patch = k.writes("target", after.result.stored), staging and Staged(k, staging)
    lines, columns = k.sizes("block", 2)
    runs, words = k.sizes("terms", 2)
    sums, offsets = cpu.scratch(after.passing), cpu.scratch(INDEX) + k.size("tables_start")

    for image, down, across, group, panel in k.tasks(5):
        top, left = down * lines, across * columns
        size = (minimum(lines, target.extent(1) - top), minimum(columns, target.extent(2) - left))
        block = Rectangle(image, top, left, group, *size)
        number = ((image * k.grid(1) + down) * k.grid(2) + across) * k.grid(3) + group
        if patch:
            corner, steps = patch.start, (patch.row_pitch, patch.pitch * windows(k)[1].stride)
        else:
            source = k.reads("source", operand)
            corner, steps = source.at(image, top, left, group), (source.stride(1), source.stride(2))
        if instruction.has_fragments:
            with k.when(cpu.memo()[0] < 0):
                Fragment.configure(k, k.reads("fragment_shapes").pointer)
        with k.when(cpu.memo()[0].differs(number)):
            cpu.memo()[0] = number
            _list_runs(k, patch, offsets)
            if patch:
                patch.stage(block)
            if not instruction.has_fragments:
                _list_pixels(k, offsets + runs, corner, steps, block)

        # AMX runs through the ends of the patch's rows too.
        sums_pitch = k.size("patch_columns") if instruction.has_fragments else block.width
        count, first_output = (block.height - 1) * sums_pitch + block.width, panel * panels.width
        weights = k.reads("weights", I32).at(group) + first_output * runs * words
        for vectors, masked in panels.shapes(k, target.extent(4) - first_output):
            if instruction.has_fragments:
                _multiply_fragments(
                    k, loop, vectors, corner, steps[1], offsets, weights, sums, count
                )
            else:
                _multiply(k, loop, panels, vectors, offsets, weights, sums, count)
            finish(k, after, block, sums, sums_pitch, first_output, vectors, panels, masked)


def _list_runs(k: Builder, patch: Staged | None, offsets: Pointer) -> None:
    """A run is a row of the window, or one tap if the taps are dilated."""
    if patch is None:
        offsets[0] = 0
        return
    down, across = windows(k)
    in_a_row = k.sizes("terms", 1)[0] // down.size
    for row in k.range(down.size):
        first = patch.row_offset(row * down.dilation)
        for column in k.range(in_a_row):
            offsets[row * in_a_row + column] = first + column * across.dilation * patch.pitch


def _list_pixels(
    k: Builder, table: Pointer, corner: Pointer, steps: tuple[Expr, Expr], block: Rectangle
) -> None:
    """A tile that overhangs the block finds its last pixel again."""
    ramp = k.iota(_ADDRESSES) * (steps[1] * corner.type.itemsize)
    for y in k.range(block.height):
        for x in k.range(0, block.width, _ADDRESSES):
            first = Cpu(k).address(corner + y * steps[0] + x * steps[1])
            table.store(y * block.width + x, ramp + first)
    count = block.height * block.width
    table.store(count, table[count - 1].splat(2 * _ADDRESSES))


def _multiply(
    k: Builder,
    loop: Loop,
    panels: Panels,
    vectors: int,
    offsets: Pointer,
    weights: Pointer,
    sums: Pointer,
    count: Expr,
) -> None:
    cpu, lanes, (runs, words) = Cpu(k), panels.lanes, k.sizes("terms", 2)
    width, heights = vectors * lanes, panels.heights(vectors, TILE_HEIGHTS)
    size, tiles = runs * words * width, (count + (heights[0] - 1)) // heights[0]
    lookahead = (
        WeightPrefetcher(k, weights + size, size, tiles * runs * words) if loop.prefetches else None
    )
    for first, height in row_tiles(k, count, heights):
        totals = [
            [k.variable(0, sums.type.vector(lanes)) for _ in range(vectors)] for _ in range(height)
        ]
        rows = [cpu.pointer(offsets[runs + first + row], loop.operand) for row in range(height)]
        for run in k.range(runs):
            start, run_weights = offsets[run], weights + run * words * width
            for word in range(loop.unrolled) or k.range(words):
                factors = [
                    run_weights.load(word * width + n * lanes, lanes) for n in range(vectors)
                ]
                for row, own in zip(rows, totals, strict=True):
                    terms = (row + start).reinterpret(I32)[word].splat(lanes)
                    for factor, total in zip(factors, own, strict=True):
                        total.value = dot(terms, factor, total.value, loop.operand)
                if lookahead:
                    lookahead.advance()
        for number, total in enumerate(total for own in totals for total in own):
            (sums + first * width).store(number * lanes, total.value)


def _multiply_fragments(
    k: Builder,
    loop: Loop,
    vectors: int,
    corner: Pointer,
    step: Expr,
    offsets: Pointer,
    weights: Pointer,
    sums: Pointer,
    count: Expr,
) -> None:
    """Registers 0 to 3 hold sums, 4 and 5 pixels, and 6 and 7 weights, `depth` words of each."""
    (runs, words, depth), side = k.sizes("terms", 3), FRAGMENT_WORDS
    fragments, itemsize = [Fragment.in_register(k, n) for n in range(8)], loop.operand.itemsize
    width, rounds = vectors * side, (count + (2 * FRAGMENT_ROWS - 1)) // (2 * FRAGMENT_ROWS)
    # Each turn prefetches an even share of the next panel.
    lines = (depth * min(vectors, 2) + (rounds - 1)) // rounds
    ahead = k.variable(runs * words * width)
    for left in range(0, vectors, 2):
        across = range(min(vectors - left, 2))
        for first, height in row_tiles(k, count, (2 * FRAGMENT_ROWS, FRAGMENT_ROWS)):
            places = [(row, column) for row in range(height // FRAGMENT_ROWS) for column in across]
            for row, column in places:
                fragments[2 * row + column].clear()
            for run in k.range(runs):
                pixels = corner + offsets[run] + first * step
                for word in k.range(0, words, depth):
                    factors = weights + (run * words + word) * width + left * side
                    for row, column in places:
                        if not column:
                            terms = pixels + step * (row * FRAGMENT_ROWS) + word * (4 // itemsize)
                            fragments[4 + row].load(terms, step * itemsize)
                        if not row:
                            fragments[6 + column].load(factors + column * side, 4 * width)
                        operands = fragments[4 + row], fragments[6 + column]
                        fragments[2 * row + column].add_product(*operands, loop.operand)
                    for _ in k.range(lines) if loop.prefetches else ():
                        Cpu(k).prefetch(weights + ahead.value, level=2)
                        ahead.value += LINE
            for row, column in places:
                place = sums + (first + row * FRAGMENT_ROWS) * width + (left + column) * side
                fragments[2 * row + column].store(place, 4 * width)


def finish(
    k: Builder,
    after: ChainForm,
    block: Rectangle,
    sums: Pointer,
    pitch: Expr,
    start: Expr,
    vectors: int,
    panels: Panels,
    masked: int,
) -> None:
    """The epilogue of a panel's outputs from `start`. Lines of sums lie `pitch` pixels apart."""
    target, epilogue = k.writes("target"), KernelChain(k, "after", after, 4)
    widths = [count * panels.lanes for count in (4, 2, 1) if vectors & count]
    strips = [Strip(k, start + sum(widths[:n]), width) for n, width in enumerate(widths)]
    if masked:
        strips[-1] = Strip.until(k, strips[-1].start, target.extent(4), widths[-1])
    outlets = [(strip, epilogue.on(strip, row_at(0, 0, 0, block.group))) for strip in strips]
    for y in k.range(block.height):
        for x in k.range(block.width):
            totals = sums + ((y * pitch + x) * sum(widths) - start)
            row = row_at(block.image, block.top + y, block.left + x, block.group)
            for strip, leave in outlets:
                strip.store(row(target), leave(totals.load(strip.start, strip.lanes), row))
