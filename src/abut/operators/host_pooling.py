"""MaxPool in NumPy, for what the kernel lacks: indices, a fourth axis, and other types."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.network import Node
from abut.ir.spec import Array
from abut.operators.limits import check_shape
from abut.operators.windows import slide, window_sizes


def max_pool(node: Node, x: Array) -> tuple[Array, Array]:
    sizes = window_sizes(node)
    if x.ndim != len(sizes) + 2:
        raise ShapeError(f"the input has shape {x.shape}; expected rank {len(sizes) + 2}")
    windows, extents = slide(node, x.shape, sizes)
    check_shape((*x.shape[:2], *extents, math.prod(sizes)), 8)
    # For each output and tap, its cell. A tap in the padding repeats one that is not.
    cells = []
    for axis, (window, extent) in enumerate(zip(windows, extents, strict=True)):
        taps = (
            np.add.outer(
                np.arange(extent) * window.stride, np.arange(window.size) * window.dilation
            )
            - window.before
        )
        is_inside = (taps >= 0) & (taps < x.shape[2 + axis])
        taps = np.where(is_inside, taps, taps[np.arange(extent), is_inside.argmax(1), None])
        cells.append(
            np.expand_dims(taps, [a for a in range(2 * len(sizes)) if a % len(sizes) != axis])
        )

    def flat(order: Literal["C", "F"]) -> Array:
        positions = np.ravel_multi_index(cells, x.shape[2:], "clip", order)
        return np.reshape(positions, (1, 1, *extents, -1))

    plane = math.prod(x.shape[2:])
    values = x.reshape(*x.shape[:2], plane)[:, :, flat("C")[0, 0]]
    best = values.argmax(-1, keepdims=True)
    within = np.take_along_axis(
        flat("F" if node.attributes.get("storage_order") else "C"), best, -1
    )
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
    return values.max(-1), planes * plane + within[..., 0]
