"""Lowers convolutions and matrix products for a GPU."""

from __future__ import annotations

import math

import numpy as np

from abut.core.move import Move
from abut.core.operations import Convolution
from abut.core.spec import FLOAT32, Array, ceil_divide, round_up
from abut.core.step import Step
from abut.core.view import View
from abut.kernels.gpu.convolution import LANES, Form, convolve
from abut.lowering.context import Context, access, fuse, traffic
from abut.lowering.gpu.tiles import Product, choose_tile


def lower_tiled(context: Context, work: Convolution, has_window: bool) -> None:
    """The operands of `work.before` are the same for every pixel."""
    source, target = work.source, work.target
    groups, height, width, channels, outputs = work.weights.shape
    pixels, weights = math.prod(target.shape[:3]), _as_matrices(context, work.weights)
    tile = choose_tile(
        Product(groups, pixels, outputs, weights.shape[1], has_window), context.device
    )
    form = Form(has_window, access(source, 0).spacing, channels % LANES > 0, outputs % LANES > 0)
    (before, inputs), (after, others) = fuse("before", work.before), fuse("after", work.after)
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
                "padded_channels": round_up(channels, LANES),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
        )
    )


def _as_matrices(context: Context, weights: View) -> View:
    """(group, tap and channel, output), with zeros that pad the channels and the outputs."""
    *outer, channels, outputs = weights.shape
    shape = (*outer, round_up(channels, LANES), round_up(outputs, LANES))
    matrices = (shape[0], math.prod(shape[1:4]), shape[4])

    def padded(values: Array) -> Array:
        result = np.zeros(shape, FLOAT32)
        result[..., :channels, :outputs] = values
        return result.reshape(matrices)

    is_ready = shape == weights.shape and weights.is_contiguous_along(-1)
    # A constant goes to the device whole, so a part of one is packed apart.
    is_part = weights.buffer.constant is not None and weights.nbytes != weights.buffer.nbytes
    if is_ready and not is_part and (reshaped := weights.reshape(matrices)):
        return reshaped
    if weights.buffer.constant is not None:
        return context.pack(weights, "matrices", padded)
    copy = View.dense(shape, FLOAT32)
    if shape != weights.shape:
        context.move([Move(View.of_constant(np.zeros((), FLOAT32)).broadcast(shape), copy)])
    context.move([Move(weights, copy._replace(shape=weights.shape))])
    return copy.restride(matrices, (copy.strides[0], *copy.strides[3:]))
