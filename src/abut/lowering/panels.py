"""Chooses the width of the CPU kernels' weight panels, and packs weights into them."""

from __future__ import annotations

import numpy as np

from abut.core.move import Move
from abut.core.spec import FLOAT32, Array, ceil_divide, round_up
from abut.core.target import Target
from abut.core.view import View
from abut.kernels.tile import Panels
from abut.lowering.context import Context


def choose_panels(outputs: int, device: Target) -> Panels:
    """The widest panels that the registers allow, unless they would leave one vector over."""
    total = ceil_divide(outputs, device.lanes)
    usual = 4 if device.registers >= 32 else 2
    vectors = min(total, usual)
    if total > usual and total % usual == 1 and total % 3 != 1:
        vectors = 3
    last = total % vectors or vectors
    return Panels(device.lanes, device.registers, vectors, last, outputs % device.lanes > 0)


def packed(weights: Array, panels: Panels) -> Array:
    """From (group, ..., output) to (group, panel, ..., lane), flat within each group."""
    groups, *inner, outputs = weights.shape
    rows = weights.size // groups // outputs
    result = np.zeros((groups, rows * round_up(outputs, panels.lanes)), FLOAT32)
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
    result = View.dense((groups, rows * round_up(outputs, panels.lanes)), FLOAT32)
    whole, rest = divmod(outputs, panels.width)
    moves = []
    for first, count, used in ((0, whole, panels.width), (whole * panels.width, 1, rest)):
        width = round_up(used, panels.lanes)
        source = weights.window((0, 0, 0, 0, first), (groups, *inner, count * used))
        target = result.window((0, first * rows), (groups, count * rows * width))
        split = source.reshape((groups, *inner, count, used))
        laid = target.reshape((groups, count, *inner, width))
        assert split is not None and laid is not None  # splitting an axis always works
        split = split.transpose((0, 4, 1, 2, 3, 5))
        moves.append(Move(split, laid._replace(shape=split.shape)))
    context.move(moves)
    return result
