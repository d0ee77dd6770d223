"""What Winograd convolution has in common on every device: its patches and its weights."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from abut.compute.product.reshaping import has_adjacent_groups
from abut.compute.winograd.toom_cook import PRODUCT_COUNTS, Patch, Transform
from abut.ir.operations import Convolution, Window
from abut.ir.sizes import least
from abut.ir.spec import FLOAT32, Array, ceil_divide
from abut.ir.view import View

_LEAST_CHANNELS = 8


def possible_patches(work: Convolution, may_mix: bool = False) -> list[Patch]:
    """With `may_mix`, also those that are wider than tall, which suit some small maps."""
    _, height, width, channels, _ = work.weights.shape
    if not work.weights.is_constant or height * width == 1 or channels < _LEAST_CHANNELS:
        return []
    if any(window.stride > 1 for window in work.windows) or not has_adjacent_groups(work):
        return []
    return [
        Patch(down, across)
        for down, across in itertools.product(*map(_transforms, work.windows))
        # Rounding errors along the two axes multiply, so only a lone axis goes past six products.
        if min(height, width) == 1
        or down.products == across.products <= 6
        or (may_mix and down.products < across.products <= 6)
    ]


def _transforms(window: Window) -> list[Transform]:
    if window.size == 1:
        return [Transform(1, 1)]
    counts = (count for count in PRODUCT_COUNTS if count > window.size)
    return [Transform(count + 1 - window.size, window.size) for count in counts]


def patches_per_image(work: Convolution, patch: Patch) -> tuple[int, ...]:
    return tuple(
        least(window.dilation, extent) * ceil_divide(extent, window.dilation * transform.outputs)
        for window, transform, extent in zip(
            work.windows, patch, work.target.shape[1:3], strict=True
        )
    )


def transformed(weights: Array, patch: Patch) -> Array:
    """From (group, y, x, channel, output) to (group, point, channel, output)."""
    groups, _, _, channels, outputs = weights.shape
    with np.errstate(invalid="ignore"):  # weights may be infinite
        points: Array = _weight_matrix(patch) @ weights.reshape(groups, patch.taps, -1)
    return points.reshape(groups, -1, channels, outputs)


@functools.cache
def _weight_matrix(patch: Patch) -> Array:
    return np.kron(patch.down.weight_matrix(), patch.across.weight_matrix()).astype(FLOAT32)


def without_group(view: View) -> View:
    return view.regroup((*view.shape[:3], view.shape[3] * view.shape[4]))
