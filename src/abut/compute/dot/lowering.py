"""Lowers a convolution of packed operands: lays out its weights, and each thread's scratch."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from abut.compute.context import Context, access, chain_form, traffic, zeros
from abut.compute.costs import cpu as costs
from abut.compute.dot.instruction import Dot
from abut.compute.dot.kernel import OVERHANG, Loop, convolve_words
from abut.compute.dot.patch import SLACK, StagedForm
from abut.compute.dot.sharing import Layer, choose_block, choose_panels
from abut.compute.halves import as_operands
from abut.compute.product.panels import packed
from abut.compute.product.reshaping import is_pointwise
from abut.ir.operations import NO_CHAIN, Convolution, IntegerConvolution, Window
from abut.ir.sizes import always, is_open
from abut.ir.spec import FLOAT32, INT32, UINT8, Array, ceil_divide, round_up
from abut.ir.step import Method, Step
from abut.ir.view import Interval, View
from abut.lang import FRAGMENT_ROWS, FRAGMENT_WORDS, type_of

_Product = TypeVar("_Product", bound=Convolution)

_FEW_CHANNELS, _FEW_ROWS = 4, 4
_SHORT_RUN = 24  # vectors of weights, that are unrolled


def lower_in_words(context: Context, work: Convolution, instruction: Dot) -> None:
    device, (down, across), size = context.device, work.windows, instruction.operand.itemsize
    groups, height, width, channels, outputs = work.weights.shape
    taps = width if across.dilation == 1 else 1  # in a run
    is_planar = (
        channels <= _FEW_CHANNELS
        and work.source.is_contiguous_along(2)
        and all(access(operand, 5).is_uniform for operand in work.before.operands)
    )
    instruction, pitch, words, depth = _run(instruction, taps, channels, is_planar)
    runs, terms = height * width // taps, (taps - 1) * pitch + channels
    if not is_planar:
        work = replace(work, source=context.contiguous(work.source))
    source, target = work.source, work.target
    if isinstance(work, IntegerConvolution):
        zero, fitting, gap = work.zero, instruction.fitting(work.zero.dtype), 0
        chain = work.before.then(fitting)
    else:
        zero, fitting, gap = (
            zeros(size)._replace(dtype=instruction.operand),
            NO_CHAIN,
            pitch - channels,
        )
        chain = as_operands(work.before, source.dtype, instruction.operand)
    before, inputs = chain_form("before", chain, passing=source.dtype)
    if is_planar:  # lanes follow pixels, so the operands of a single channel are not dense
        before = before._replace(
            accesses=tuple(x._replace(spacing="same") for x in before.accesses)
        )
    widest = device.vector_bytes // (size if instruction.total == FLOAT32 else 1)
    lanes = device.lanes if is_planar else min(widest, 1 << channels.bit_length() - 1)
    padding, _ = chain_form("", fitting, passing=zero.dtype)
    staging = StagedForm(lanes, channels * is_planar, before, padding, gap)
    is_ready = not (is_planar or before.formula.terms or instruction.has_fragments)
    is_staged = not (is_ready and channels * size % 4 == 0 and is_pointwise(work))

    def in_words(weights: Array) -> Array:
        spaced = np.pad(weights, [(0, 0)] * 3 + [(0, pitch - channels), (0, 0)], "edge")
        spaced[..., channels:, :] = 128 * (weights.dtype == UINT8)
        return instruction.words(
            spaced.reshape(groups, runs, taps * pitch, -1)[:, :, :terms], words
        )

    panels = choose_panels(outputs, runs * words, instruction, device)
    layout = (instruction, panels, runs, pitch)
    weights = context.pack(work.weights, layout, lambda x: packed(x, panels, in_words))

    pixel_bytes, halo = down.stride * across.stride * pitch * size, (down.reach - 1) // down.stride
    cycles = costs.STAGING_CYCLES + costs.PROLOGUE_CYCLES * len(before.formula.terms)
    layer = Layer._make([*target.shape, runs * words, pixel_bytes, halo, cycles])
    lines, columns = choose_block(layer, panels, instruction, device)
    patch_columns = columns + (across.reach - 1) // across.stride
    row_pitch = patch_columns * across.stride * pitch
    plane_pitch = round_up((lines + halo) * row_pitch + SLACK, 64)
    pixels = lines * patch_columns + OVERHANG
    tables_start = pixels * panels.width * 4
    patch_start = round_up(tables_start + (runs + pixels) * 8, 64)
    patch_bytes = (down.stride * plane_pitch + OVERHANG * across.stride * pitch) * size

    after, others = chain_form("after", work.after, passing=instruction.total)
    is_short = words * max(panels.vectors, 2) <= _SHORT_RUN and not instruction.has_fragments
    prefetches = not is_short and groups * outputs > panels.width
    if not is_open([rows := math.prod(target.shape[:3])]) and rows < _FEW_ROWS:
        # The weights stream by once, which the processor foresees itself.
        panels, prefetches = panels._replace(most_rows=rows), False
    loop = Loop(type_of(instruction.operand), words * is_short, prefetches)
    blocks = (ceil_divide(target.shape[1], lines), ceil_divide(target.shape[2], columns))
    context.method = Method(
        "AMX" if instruction.has_fragments else "dot products",
        work.weights.dtype if instruction.total == INT32 else instruction.operand,
    )
    context.steps.append(
        Step(
            convolve_words(instruction, panels, loop, staging if is_staged else None, after),
            (target.shape[0], *blocks, groups, ceil_divide(outputs, panels.width)),
            {
                "source": source,
                "target": target,
                "weights": weights,
                "zero": zero,
                "y_window": down,
                "x_window": across,
                "block": (lines, columns),
                "terms": (runs, words, depth),
                "pitches": (pitch, row_pitch, plane_pitch),
                "patch_columns": patch_columns,
                "tables_start": tables_start // 8,
                "patch_start": patch_start // size,
                "fragment_shapes": _fragment_shapes(depth),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
            scratch=patch_start + is_staged * patch_bytes,
        )
    )


def without_gaps(work: _Product) -> _Product:
    """Along an axis with one tap and no padding, the stride becomes the source's."""
    source, windows = work.source, list(work.windows)
    for axis, window in enumerate(windows, 1):
        extent = work.target.shape[axis]
        if window.size == 1 and not is_open(window) and window.before == window.after == 0:
            if not always(window.stride, 1):
                source = source.cut(axis, Interval(0, extent, window.stride))
            windows[axis - 1] = Window()
    return replace(work, source=source, windows=(windows[0], windows[1]))


class _Run(NamedTuple):
    """The terms that lie side by side in a patch: a row of the window, or else one tap."""

    instruction: Dot
    pitch: int  # operands from one pixel to the next
    words: int
    depth: int  # the words that one instruction takes


def _run(instruction: Dot, taps: int, channels: int, is_planar: bool) -> _Run:
    each = 4 // instruction.operand.itemsize
    line, plain = FRAGMENT_WORDS * each, instruction._replace(has_fragments=False)
    # AMX would multiply mostly by zeros.
    instruction = instruction if 2 * taps * channels >= line else plain
    # It loads rows that straddle two cache lines at half the speed.
    is_aligned = instruction.has_fragments and 4 * round_up(channels, line) <= 5 * channels
    pitch = round_up(channels, line) if is_aligned else channels
    if instruction.total == INT32:
        depth = FRAGMENT_WORDS if instruction.has_fragments else 1
        words = ceil_divide((taps - 1) * pitch + channels, each)
        return _Run(instruction, pitch, round_up(words, depth), depth)
    # A run of floats ends with its last pixel, so it divides evenly among instructions.
    for pitch in itertools.count(round_up(pitch, each), each):  # noqa: B020
        words = taps * pitch // each
        count = ceil_divide(words, FRAGMENT_WORDS) if instruction.has_fragments else words
        if words % count == 0:
            return _Run(instruction, pitch, words, words // count)
        if is_planar:
            break
    return _run(plain, taps, channels, is_planar)


@functools.cache
def _fragment_shapes(depth: int) -> View:
    """As `ldtilecfg` takes them: the palette, then each register's bytes in a row, and its rows."""
    words = [FRAGMENT_WORDS] * 4 + [depth] * 2 + [FRAGMENT_WORDS] * 2
    rows = [FRAGMENT_ROWS] * 6 + [depth] * 2
    table = np.zeros(64, UINT8)
    table[0], table[16:32:2], table[48:56] = 1, np.multiply(words, 4), rows
    return View.of_constant(table)
