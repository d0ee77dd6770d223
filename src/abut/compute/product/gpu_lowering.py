"""Lowers convolutions and matrix products for a GPU."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from abut.compute.context import Context, access, chain_form, traffic
from abut.compute.halves import narrowest
from abut.compute.product.fragment_lowering import lower_fragments
from abut.compute.product.fragment_tiles import choose_fragment_tile
from abut.compute.product.gpu_kernel import BitFields, Form, Packing, convolve
from abut.compute.product.gpu_pixels import LANES
from abut.compute.product.gpu_tiles import ProductShape, choose_tile
from abut.compute.product.reshaping import is_pointwise
from abut.ir.dtypes import DType
from abut.ir.move import Move
from abut.ir.operations import Convolution
from abut.ir.sizes import all_always, is_multiple, typical
from abut.ir.spec import FLOAT32, Array, ceil_divide, round_up
from abut.ir.step import Step
from abut.ir.view import View
from abut.lang import dtype_of, type_of


class _Matrices(NamedTuple):
    dtype: DType


def has_window(work: Convolution) -> bool:
    return not is_pointwise(work) or not all_always(work.target.shape[:2], (1, 1))


def lower_tiled(
    context: Context, work: Convolution, has_window: bool, operand: DType | None
) -> None:
    """The operands of `work.before` are the same for every pixel. `operand` is matrix units'."""
    if operand is not None:
        product = ProductShape.of(work, has_window, operand.itemsize)
        if tile := choose_fragment_tile(product, context.device, operand):
            lower_fragments(context, work, has_window, operand, tile)
            return
    emit_tiled(context, work, _as_matrices(context, work.weights), has_window, {})


def emit_tiled(
    context: Context,
    work: Convolution,
    weights: View,
    has_window: bool,
    arguments: dict[str, View],
    packing: Packing | None = None,
    fields: BitFields | None = None,
) -> None:
    """With `packing`, zeros among the weights meet whatever lies beyond the channels."""
    source, target, each = work.source, work.target, 4 if packing and packing.is_single else 1
    groups, height, width, channels, outputs = work.weights.shape
    pixels, terms = (
        math.prod(target.shape[:3]),
        round_up(channels if fields else weights.shape[1], LANES),
    )
    tile = choose_tile(
        ProductShape.of(work, has_window)._replace(terms=typical(terms)), context.device
    )
    is_finite = not (packing or fields) and weights.is_constant
    is_finite = is_finite and bool(np.isfinite(work.weights.values()[..., -1:, :]).all())
    ragged = (not is_multiple(source.shape[4], each * LANES), not is_multiple(outputs, LANES))
    spacing = access(source, 0).spacing
    form = Form(has_window, spacing, *ragged, is_finite, type_of(weights.dtype), packing, fields)
    form = form._replace(may_flush=weights.dtype == context.precision != FLOAT32)
    before, inputs = chain_form("before", work.before, passing=source.dtype)
    after, others = chain_form("after", work.after, passing=dtype_of(form.type))
    context.steps.append(
        Step(
            convolve(tile, form, before, after),
            (groups, ceil_divide(pixels, tile.rows), ceil_divide(outputs, tile.columns)),
            {
                "source": source,
                "target": target,
                "weights": weights,
                "y_window": work.windows[0],
                "x_window": work.windows[1],
                "pixels": pixels,
                "map": target.shape[1:3],
                "terms": terms,
                "padded_channels": round_up(ceil_divide(source.shape[4], each), LANES),
                **arguments,
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
        )
    )


def _as_matrices(context: Context, weights: View) -> View:
    """(group, tap and channel, output), with the outputs and each tap's channels padded."""
    groups, height, width, channels, outputs = weights.shape
    is_constant, held = weights.is_constant, context.packed.layouts(weights)
    dtypes = [layout.dtype for layout in held if isinstance(layout, _Matrices)]
    dtype = dtypes[0] if dtypes else narrowest(weights, context.device, context.precision)
    pitch = channels if height * width == 1 else round_up(channels, LANES)
    shape = (groups, height, width, pitch, round_up(outputs, LANES))
    matrices = (groups, height * width * pitch, shape[4])

    def padded(values: Array) -> Array:
        result = np.zeros(shape, dtype)
        result[..., :channels, :outputs] = values
        return result.reshape(matrices)

    is_ready = (
        dtype == FLOAT32
        and is_multiple(outputs, LANES)
        and (height * width == 1 or is_multiple(channels, LANES))
        and weights.is_contiguous_along(-1)
    )
    # A constant goes to the device whole, so a part of one is packed apart.
    is_part = is_constant and weights.nbytes != weights.buffer.nbytes
    if is_ready and not is_part and (reshaped := weights.reshape(matrices)):
        return reshaped
    if is_constant:
        return context.pack(weights, _Matrices(dtype), padded)
    copy = View.dense(shape, FLOAT32)
    if height * width > 1 and not is_multiple(
        channels, LANES
    ):  # what the padding of the outputs holds does not matter
        context.move([Move(View.of_constant(np.zeros((), FLOAT32)).broadcast(shape), copy)])
    context.move([Move(weights, copy._replace(shape=weights.shape))])
    return copy.restride(matrices, (copy.strides[0], *copy.strides[3:]))
