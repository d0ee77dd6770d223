"""Cuts a dot convolution into CPU tasks: rectangles of pixels, by panels of outputs."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from abut.compute.costs import cpu as costs
from abut.compute.dot.instruction import Dot
from abut.compute.product.tile import MOST_ROWS, Panels
from abut.ir.sizes import derived, typical
from abut.ir.spec import FLOAT32, ceil_divide, round_up
from abut.ir.target import Target
from abut.lang import FRAGMENT_ROWS, I32

_MOST_ROWS = 8  # of a register tile. Each takes an address register
_SUMS_BYTES = 24 << 10  # of a block whose weights stay in cache, so that its sums stay in the first
_FEW_LINES = 4  # over which a block spreads the rows that it shares with its neighbours


class Layer(NamedTuple):
    images: int
    height: int
    width: int
    groups: int
    outputs: int
    words: int  # of each sum
    pixel_bytes: int  # that a patch has for each of the target's pixels
    halo: int  # the rows that a block needs besides those of its own lines
    staging_cycles: float  # for each byte of a patch


def choose_panels(outputs: int, words: int, instruction: Dot, device: Target) -> Panels:
    """The widest that leave no narrow one over. They serve every plan, so weights are held once."""
    total = ceil_divide(outputs, device.lanes)
    # AMX waits for large weights, so more threads should share the reading of them.
    is_heavy = instruction.has_fragments and 4 * words * outputs > device.core_cache // 8
    widths = (4, 3) if device.registers >= 32 and not is_heavy else (2,)
    vectors = min(total, next((n for n in widths if total % n != 1), widths[0]))
    last, is_ragged = total % vectors or vectors, outputs % device.lanes > 0
    # Two instructions to a product need a register between them.
    registers = device.registers - (instruction.operand == np.int16)
    # A dot product of floats takes longer, so more sums must be in flight.
    rows = MOST_ROWS if vectors == 1 and instruction.total == FLOAT32 else _MOST_ROWS
    return Panels(device.lanes, registers, vectors, last, is_ragged, I32, rows, I32)


def choose_block(layer: Layer, panels: Panels, instruction: Dot, device: Target) -> tuple[int, int]:
    """Lines and columns, with which the slowest thread is done soonest at the typical sizes."""
    usual = layer._replace(
        images=typical(layer.images), height=typical(layer.height), width=typical(layer.width)
    )
    limits = (layer.halo, *_limits(usual, panels, instruction, device))
    lines, columns = (
        derived(_side, axis, layer.height, layer.width, *limits, low=1) for axis in (0, 1)
    )
    return lines, columns


def _side(axis: int, height: int, width: int, halo: int, most: int, unit: int, ways: int) -> int:
    """For blocks of `most` pixels or fewer, whose number is a multiple of `ways` if it can be."""
    if height == 1:
        count = round_up(ceil_divide(width, most), ways)
        return (1, min(round_up(ceil_divide(width, count), unit), width))[axis]
    fewest = min(max(_FEW_LINES, halo) if halo else 1, height)
    across = ceil_divide(width, max(most // fewest, 2 * FRAGMENT_ROWS))
    columns = ceil_divide(width, across)
    down = ceil_divide(height, max(most // columns, fewest))
    lines = ceil_divide(height, ceil_divide(round_up(down * across, ways), across))
    return (lines, columns)[axis]


@functools.lru_cache(4096)
def _limits(layer: Layer, panels: Panels, instruction: Dot, device: Target) -> tuple[int, int, int]:
    unit = FRAGMENT_ROWS if instruction.has_fragments else 2
    count = ceil_divide(layer.outputs, panels.width)
    panel_bytes = 4 * layer.words * panels.width
    # Weights that do not stay in a core's cache are fetched for each block, which is then large.
    is_cached = layer.groups * count * panel_bytes < device.core_cache // 2
    most = max(device.core_cache // 3 // (layer.pixel_bytes + 4 * panels.width), 2 * FRAGMENT_ROWS)
    most = min(most, _SUMS_BYTES // 4 // panels.width) if is_cached else most
    pace = costs.AMX_CYCLES if instruction.has_fragments else 1 / costs.PRODUCTS_PER_CYCLE

    def cycles(ways: int) -> float:
        lines, columns = (_side(n, *layer[1:3], layer.halo, most, unit, ways) for n in (0, 1))
        blocks = ceil_divide(layer.height, lines) * ceil_divide(layer.width, columns)
        tasks = ceil_divide(layer.images * blocks * layer.groups * count, device.threads)
        vectors = round_up(lines * columns, unit) * panels.vectors
        fetched = min(tasks, layer.groups * count) if is_cached else tasks
        staged = ceil_divide(tasks, count) * (lines + layer.halo) * columns * layer.pixel_bytes
        each = vectors * (layer.words * pace + costs.DOT_EPILOGUE_CYCLES) + costs.DOT_TASK_CYCLES
        return (
            tasks * each
            + fetched * panel_bytes * costs.DOT_FETCH_CYCLES_PER_BYTE
            + staged * layer.staging_cycles
        )

    divisors = (ways for ways in range(device.threads, 0, -1) if device.threads % ways == 0)
    return most, unit, min(divisors, key=cycles)
