"""Packs weights into the panels that the CPU kernels read."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from abut.compute.context import Context
from abut.compute.product.tile import Panels
from abut.interop import result_pool
from abut.interop.store import release
from abut.ir.move import Move
from abut.ir.spec import Array, round_up
from abut.ir.view import View
from abut.lang import dtype_of

_PIECE_BYTES = 2 << 20  # of plain weights, that are in memory at a time


class Paneled(NamedTuple):
    """A layout: the form that a method gives the weights (None if direct), and the panels."""

    form: Hashable
    panels: Panels


def held_panels(context: Context, weights: View) -> dict[Hashable, list[Panels]]:
    """By form, the panels in which some plan holds the weights already."""
    held: dict[Hashable, list[Panels]] = {}
    for layout in context.packed.layouts(weights):
        if isinstance(layout, Paneled):
            held.setdefault(layout.form, []).append(layout.panels)
    return held


def packed(
    weights: Array, panels: Panels, arrange: Callable[[Array], Array] | None = None
) -> Array:
    """From (group, ..., output) to (group, panel, ..., lane), flat within each group.

    `arrange` is first done to the weights of each panel, so that no large result of it is held.
    """
    groups, *inner, _ = (weights if arrange is None else arrange(weights[..., :1])).shape
    rows, outputs = math.prod(inner), weights.shape[-1]
    dtype = weights.dtype if panels.stored is None else dtype_of(panels.stored)
    result = result_pool.lasting_zeros((groups, rows * round_up(outputs, panels.lanes)), dtype)
    # A matrix mostly lies row by row, so that each panel would read all of its pages.
    by_rows = arrange is None and abs(weights.strides[-2]) > abs(weights.strides[-1])
    height = max(_PIECE_BYTES // weights[..., 0, :].nbytes, 1) if by_rows else max(*inner, 1)
    is_large = weights.nbytes > _PIECE_BYTES
    for top in range(0, inner[-1], height):
        band = weights if arrange else weights[..., top : top + height, :]
        for first in range(0, outputs, panels.width):
            plain = band[..., first : first + panels.width]
            width = round_up(used := plain.shape[-1], panels.lanes)
            panel = result[:, first * rows : (first + width) * rows].reshape(groups, *inner, width)
            values = plain if arrange is None else arrange(plain)
            panel[..., top : top + height, :used] = values
            if is_large and not by_rows:
                release(plain)
        if is_large:
            release(band)
    if panels.paired:
        result[...] = result.reshape(groups, -1, 2, panels.width).swapaxes(2, 3).reshape(groups, -1)
    return result


def pack_weights(context: Context, weights: View, panels: Panels) -> View:
    """A convolution's weights in panels: packed now if constant, or else by a step of each run."""
    if weights.buffer.constant is not None:
        return context.pack(weights, Paneled(None, panels), lambda values: packed(values, panels))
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
