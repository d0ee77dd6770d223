"""Lowers a convolution of bytes for the CPU: lays out its weights, and each thread's scratch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from abut.compute.context import Context, access, fuse, traffic
from abut.compute.integer.dots import Dot
from abut.compute.integer.kernel import OVERHANG, Loop, convolve_bytes
from abut.compute.integer.patch import SLACK, Staging
from abut.compute.integer.sharing import Layer, choose_block, choose_panels
from abut.compute.product.panels import packed
from abut.compute.product.reshaping import is_pointwise
from abut.ir.operations import IntegerConvolution
from abut.ir.spec import INT32, UINT8, Array, ceil_divide, round_up
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import TILE_BYTES, TILE_ROWS, type_of

_FEW_CHANNELS = 4
_SHORT_RUN = 24  # vectors of weights, that are unrolled
_COPY_CYCLES, _TERM_CYCLES = 0.05, 0.02  # to stage a byte, and for each term of a prologue


def lower_for_cpu(context: Context, work: IntegerConvolution, instruction: Dot) -> None:
    device, (down, across), size = context.device, work.windows, instruction.operand.itemsize
    groups, height, width, channels, outputs = work.weights.shape
    if width * channels < TILE_BYTES // 2:  # AMX would multiply mostly by zeros
        instruction = Dot(instruction.operand)
    is_planar = (
        channels <= _FEW_CHANNELS
        and work.source.is_contiguous_along(2)
        and all(access(operand, 5).is_uniform for operand in work.before.operands)
    )
    if not is_planar:
        work = replace(work, source=context.contiguous(work.source))
    source, target = work.source, work.target
    fitting = instruction.fitting(work.zero.dtype)
    before, inputs = fuse("before", work.before.then(fitting), passing=source.dtype)
    if is_planar:  # lanes follow pixels, so the operands of a single channel are not dense
        before = before._replace(
            accesses=tuple(x._replace(spacing="same") for x in before.accesses)
        )
    lanes = device.lanes if is_planar else min(device.vector_bytes, 1 << channels.bit_length() - 1)
    staging = Staging(
        type_of(source.dtype),
        lanes,
        channels * is_planar,
        before,
        type_of(work.zero.dtype),
        fitting.formula,
    )
    is_ready = not (is_planar or before.formula.terms or instruction.has_tiles or channels % 4)
    is_staged = not (is_ready and is_pointwise(work))

    # AMX loads rows that straddle two cache lines at half the speed.
    is_aligned = instruction.has_tiles and 4 * round_up(channels, TILE_BYTES) <= 5 * channels
    pitch = round_up(channels, TILE_BYTES) if is_aligned else channels
    taps = width if across.dilation == 1 else 1  # in a run
    runs, terms = height * width // taps, (taps - 1) * pitch + channels
    words = round_up(terms, instruction.terms) * size // 4

    def in_words(weights: Array) -> Array:
        spaced = np.pad(weights, [(0, 0)] * 3 + [(0, pitch - channels), (0, 0)], "edge")
        spaced[..., channels:, :] = 128 * (weights.dtype == UINT8)
        return instruction.words(spaced.reshape(groups, runs, taps * pitch, -1)[:, :, :terms])

    panels = choose_panels(outputs, runs * words, instruction, device)
    layout = (instruction, panels, runs)
    weights = context.pack(work.weights, layout, lambda x: packed(x, panels, in_words))

    pixel_bytes, halo = down.stride * across.stride * pitch * size, (down.reach - 1) // down.stride
    cycles = _COPY_CYCLES + _TERM_CYCLES * len(before.formula.terms)
    layer = Layer._make([*target.shape, runs * words, pixel_bytes, halo, cycles])
    lines, columns = choose_block(layer, panels, instruction, device)
    patch_columns = columns + (across.reach - 1) // across.stride
    row_pitch = patch_columns * across.stride * pitch
    plane_pitch = round_up((lines + halo) * row_pitch + SLACK, 64)
    pixels = lines * patch_columns + OVERHANG
    tables_start = pixels * panels.width * 4
    patch_start = round_up(tables_start + (runs + pixels) * 8, 64)
    patch_bytes = (down.stride * plane_pitch + OVERHANG * across.stride * pitch) * size

    after, others = fuse("after", work.after, passing=INT32)
    is_short = words * max(panels.vectors, 2) <= _SHORT_RUN and not instruction.has_tiles
    prefetches = not is_short and groups * outputs > panels.width
    loop = Loop(type_of(instruction.operand), words * is_short, prefetches)
    blocks = (ceil_divide(target.shape[1], lines), ceil_divide(target.shape[2], columns))
    context.steps.append(
        Step(
            convolve_bytes(instruction, panels, loop, staging if is_staged else None, after),
            (target.shape[0], *blocks, groups, ceil_divide(outputs, panels.width)),
            {
                "source": source,
                "target": target,
                "weights": weights,
                "zero": work.zero,
                "y_window": down,
                "x_window": across,
                "block": (lines, columns),
                "terms": (runs, words),
                "pitches": (pitch, row_pitch, plane_pitch),
                "patch_columns": patch_columns,
                "tables_start": tables_start // 8,
                "patch_start": patch_start // size,
                "tile_shapes": _TILE_SHAPES,
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
            scratch=patch_start + is_staged * patch_bytes,
        )
    )


# As `ldtilecfg` takes them: the palette, then the bytes in a row and the rows of each tile.
_TILE_SHAPES = View.of_constant(
    np.array([1] + [0] * 15 + [TILE_BYTES, 0] * 8 + [0] * 16 + [TILE_ROWS] * 8 + [0] * 8, UINT8)
)
