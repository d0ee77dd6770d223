"""Lowers convolutions and matrix products by constant weights for a GPU's matrix units."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from abut.compute.context import Context, access, chain_form, traffic
from abut.compute.halves import (
    HALVES,
    LARGEST_FLOAT16,
    as_operands,
    is_layer,
    is_within,
    multiplies_halves,
)
from abut.compute.product.fragment_kernel import (
    PANEL,
    SHARERS,
    Form,
    FragmentTile,
    convolve_fragments,
)
from abut.compute.product.gpu_pixels import LANES
from abut.ir.dtypes import DType
from abut.ir.operations import Chain, Convolution
from abut.ir.spec import FLOAT32, INT32, Array, ceil_divide, round_up
from abut.ir.step import Method, Step
from abut.lang import type_of

_MOST_TERMS = 1 << 20  # that the kernel's quick division reaches


class _Layout(NamedTuple):
    operand: DType


def operand_of(context: Context, work: Convolution) -> DType | None:
    """What matrix units could multiply. Weights must be finite, since they also meet zeros."""
    device, weights = context.device, work.weights
    is_half = is_layer(work) and multiplies_halves(device, context.precision)
    if not (weights.is_constant and (is_half or "fast TF32" in device.features)):
        return None
    operand = context.precision if is_half else FLOAT32
    if _Layout(operand) in context.packed.layouts(weights):
        return operand
    _, height, width, channels, _ = weights.shape
    is_short = height * width * round_up(channels, 2 * LANES) < _MOST_TERMS
    return operand if is_short and is_within(weights, LARGEST_FLOAT16) else None


def lower_fragments(
    context: Context, work: Convolution, has_window: bool, operand: DType, tile: FragmentTile
) -> None:
    """The operands of `work.before` are the same for every pixel."""
    source, target, lanes = work.source, work.target, 4 * LANES // operand.itemsize
    groups, height, width, channels, outputs = work.weights.shape
    pixels, tap_vectors = math.prod(target.shape[:3]), ceil_divide(channels, lanes)
    weights = context.pack(work.weights, _Layout(operand), lambda x: _in_fragments(x, operand))
    ragged = (channels if channels < lanes else 0, channels % lanes > 0, outputs % LANES > 0)
    views = [target, *work.after.operands]
    rows = [view.reshape((1, 1, pixels, *view.shape[3:])) for view in views]
    target, *operands = filter(None, rows) if all(rows) else views
    form = Form(type_of(operand), has_window, all(rows), access(source, 0).spacing, *ragged)
    chain = as_operands(work.before, source.dtype, operand) if operand in HALVES else work.before
    before, inputs = chain_form("before", chain, passing=source.dtype)
    after, others = chain_form("after", Chain(work.after.formula, tuple(operands)))
    context.method = Method(
        "three TF32 products" if operand == FLOAT32 else "tensor cores", operand
    )
    context.steps.append(
        Step(
            convolve_fragments(tile, form, before, after),
            (groups, ceil_divide(pixels, tile.rows), ceil_divide(outputs, tile.columns)),
            {
                "source": source,
                "target": target,
                "weights": weights,
                "y_window": work.windows[0],
                "x_window": work.windows[1],
                "pixels": pixels,
                "map": work.target.shape[1:3],
                "per_tap": 1 / tap_vectors,
                "per_row": 1 / width,
                "vectors": height * width * tap_vectors,
                "tap_vectors": tap_vectors,
                "rounds": ceil_divide(height * width * tap_vectors, SHARERS * tile.slices),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
        )
    )


def _in_fragments(weights: Array, operand: DType) -> Array:
    """From (group, y, x, channel, output) to (group, panel, word).

    A panel's words are (round, half, step, quad, member, word of the step, output of the half).
    """
    groups, height, width, channels, outputs = weights.shape
    each, columns = 4 // operand.itemsize, round_up(outputs, PANEL)
    pitch, taps = round_up(channels, LANES * each), height * width
    matrix = np.zeros((groups, round_up(taps * pitch, SHARERS * LANES * each), columns), operand)
    by_tap = matrix[:, : taps * pitch].reshape(groups, height, width, pitch, columns)
    by_tap[..., :channels, :outputs] = weights
    split = matrix.reshape(groups, -1, SHARERS, 2, 2, each, columns // PANEL, PANEL // LANES, 2, 2)
    ordered = np.ascontiguousarray(split.transpose(0, 6, 1, 8, 3, 7, 2, 4, 9, 5))
    return ordered.reshape(groups, columns // PANEL, -1).view(INT32)
