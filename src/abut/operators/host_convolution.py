"""Convolutions of integers in NumPy. They add up in float64, which is exact and fast."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.network import Node
from abut.ir.spec import Array
from abut.operators.convolution import check_channels
from abut.operators.limits import check_shape
from abut.operators.windows import slide


def integer_convolution(
    node: Node, x: Array, weights: Array, x_zero: Array | None = None, zeros: Array | None = None
) -> Array:
    if not 2 < x.ndim == weights.ndim:
        raise ShapeError(
            f"the input has shape {x.shape} and the weight {weights.shape}; "
            "expected one rank, of 3 or more"
        )
    groups, images = node.attributes.get("group", 1), len(x)
    check_channels(x.shape, weights.shape, groups, weights.shape[1] * groups)
    windows, extents = slide(replace(node, op="Conv"), x.shape, weights.shape[2:])
    pads = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    depth = math.prod(weights.shape[1:])
    check_shape([extent + sum(pad) for extent, pad in zip(x.shape, pads, strict=True)], 8)
    check_shape((images, groups * depth + len(weights), *extents), 8)
    wide = np.pad(x.astype(np.float64) - (0 if x_zero is None else x_zero.item()), pads)
    axes = list(zip(windows, wide.strides[2:], strict=True))
    strides = [w.dilation * step for w, step in axes] + [w.stride * step for w, step in axes]
    under_taps = np.lib.stride_tricks.as_strided(
        wide, (*x.shape[:2], *weights.shape[2:], *extents), (*wide.strides[:2], *strides)
    )
    filters = weights.reshape(len(weights), depth).astype(np.float64)
    filters -= 0 if zeros is None else zeros.reshape(-1, 1)
    columns = under_taps.reshape(images, groups, depth, math.prod(extents))
    sums = filters.reshape(groups, len(weights) // groups, depth) @ columns
    return np.asarray(sums.reshape(images, len(weights), *extents))


def quantised_convolution(
    node: Node,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weights: Array,
    scales: Array,
    zeros: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
) -> Array:
    sums = integer_convolution(node, x, weights, x_zero, zeros)
    per_channel, bounds = (-1, *[1] * (x.ndim - 2)), np.iinfo(zero.dtype)
    sums += 0 if bias is None else bias.reshape(per_channel)
    stored = sums.astype(np.float32)
    stored *= (x_scale.item() * scales / scale.item()).reshape(per_channel)
    return np.asarray((np.rint(stored) + zero.item()).clip(bounds.min, bounds.max))
