"""Packs weights into the panels that the CPU kernels read."""

from __future__ import annotations

import numpy as np

from abut.compute.context import Context
from abut.compute.product.tile import Panels
from abut.ir.move import Move
from abut.ir.spec import Array, round_up
from abut.ir.view import View


def packed(weights: Array, panels: Panels) -> Array:
    """From (group, ..., output) to (group, panel, ..., lane), flat within each group."""
    groups, *inner, outputs = weights.shape
    rows = weights.size // groups // outputs
    result = np.zeros((groups, rows * round_up(outputs, panels.lanes)), weights.dtype)
    for first in range(0, outputs, panels.width):
        part = weights[..., first : first + panels.width]
        width = round_up(part.shape[-1], panels.lanes)
        panel = result[:, first * rows : (first + width) * rows].reshape(groups, *inner, width)
        panel[..., : part.shape[-1]] = part
    return result


def pack_weights(context: Context, weights: View, panels: Panels) -> View:
    """A convolution's weights in panels: packed now if constant, or else by a step of each run."""
    if weights.buffer.constant is not None:
        return context.pack(weights, panels, lambda values: packed(values, panels))
    groups, *inner, outputs = weights.shape
    rows = weights.size // groups // outputs
    result = View.dense((groups, rows * round_up(outputs, panels.lanes)), weights.dtype)
    whole, rest = divmod(outputs, panels.width)
    moves = []
    for first, count, used in ((0, whole, panels.width), (whole * panels.width, 1, rest)):
        width = round_up(used, panels.lanes)
        source = weights.window((0, 0, 0, 0, first), (groups, *inner, count * used))
        target = result.window((0, first * rows), (groups, count * rows * width))
        split = source.regroup((groups, *inner, count, used)).transpose((0, 4, 1, 2, 3, 5))
        laid = target.regroup((groups, count, *inner, width))
        moves.append(Move(split, laid._replace(shape=split.shape)))
    context.move(moves)
    return result
