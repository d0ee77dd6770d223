"""Decides where Winograd convolution pays, and lowers it."""

from __future__ import annotations

import itertools
import math

import numpy as np

from abut.core.operations import Convolution, Window
from abut.core.spec import FLOAT32, Array, ceil_divide, round_up
from abut.core.step import Step
from abut.core.target import Target
from abut.core.view import View
from abut.kernels.tile import MOST_ROWS, Panels
from abut.kernels.toom_cook import PRODUCT_COUNTS, Transform
from abut.kernels.winograd import TILE_HEIGHTS, UNROLL, Patch, winograd
from abut.lowering.context import Context, fuse, zeros
from abut.lowering.panels import packed
from abut.lowering.sharing import PRODUCTS_PER_CYCLE, Product, share
from abut.lowering.window import traffic

# The cost model, in cycles of one core.
_TRANSFORM_CYCLES = 4  # for one vector at one point, in or out
_WEIGHT_BYTES_PER_CYCLE = 10  # weights come from memory, or from a cache that others share


def choose_patch(work: Convolution, device: Target) -> Patch | None:
    """The patch that costs least, or None if that is direct convolution."""
    groups, height, width, channels, outputs = work.weights.shape
    is_plain = all(window.stride == window.dilation == 1 for window in work.windows)
    is_constant = work.weights.buffer.constant is not None
    if groups > 1 or height * width == 1 or channels < 8 or not (is_plain and is_constant):
        return None
    inputs, results = ceil_divide(channels, device.lanes), ceil_divide(outputs, device.lanes)

    def cycles(patches: int, points: int, transform_cycles: float) -> float:
        products = patches * points * channels * results / PRODUCTS_PER_CYCLE
        streaming = points * channels * results * device.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        transforms = patches * points * (inputs + results) * transform_cycles
        return max(products, streaming) + min(products, streaming) / 4 + transforms

    costs: dict[Patch | None, float] = {
        None: cycles(math.prod(work.target.shape[:3]), height * width, 0)
    }
    for patch in itertools.starmap(Patch, itertools.product(*map(_transforms, work.windows))):
        # Rounding errors along the two axes multiply, so only a lone axis goes past six products.
        if min(height, width) == 1 or max(patch.down.products, patch.across.products) <= 6:
            count = work.target.shape[0] * math.prod(_patches_per_image(work.target, patch))
            costs[patch] = cycles(round_up(count, 2), patch.points, _TRANSFORM_CYCLES)
    return min(costs, key=costs.__getitem__)


def _transforms(window: Window) -> list[Transform]:
    if window.size == 1:
        return [Transform(1, 1)]
    counts = (count for count in PRODUCT_COUNTS if count > window.size)
    return [Transform(count + 1 - window.size, window.size) for count in counts]


def _patches_per_image(target: View, patch: Patch) -> tuple[int, int]:
    _, height, width, *_ = target.shape
    return ceil_divide(height, patch.down.outputs), ceil_divide(width, patch.across.outputs)


def _transformed(weights: Array, patch: Patch, panels: Panels) -> Array:
    _, height, width, channels, outputs = weights.shape
    matrix = np.kron(patch.down.weight_matrix(), patch.across.weight_matrix()).astype(FLOAT32)
    padded = np.zeros((height, width, round_up(channels, UNROLL), outputs), FLOAT32)
    padded[:, :, :channels] = weights[0]
    points = matrix @ padded.reshape(height * width, -1)
    return packed(points.reshape(1, -1, outputs), panels)


def lower_winograd(context: Context, work: Convolution, patch: Patch) -> None:
    def without_group(view: View) -> View:
        return view.restride(view.shape[:3] + view.shape[4:], view.strides[:3] + view.strides[4:])

    device, lanes = context.device, context.device.lanes
    source, target = without_group(work.source), without_group(work.target)
    _, height, width, channels, outputs = work.weights.shape
    per_image = _patches_per_image(target, patch)
    patches = target.shape[0] * math.prod(per_image)

    # A block shares a core's cache with the weights if they fit. If they do not, it has to be
    # large enough for the products to hide the time that the weights take to arrive.
    patch_bytes = patch.points * (round_up(channels, lanes) + min(outputs, 4 * lanes)) * 4
    room = device.core_cache * 3 // 4 - patch.points * channels * outputs * 4
    most = min(room // patch_bytes, 24) if room >= 12 * patch_bytes else 36
    product = Product(patches, 1, outputs, most, _TRANSFORM_CYCLES / lanes, TILE_HEIGHTS)
    panels, block, grid = share(product, device)
    weights = context.pack(work.weights, (patch, panels), lambda w: _transformed(w, patch, panels))

    # Planes an odd number of cache lines apart stay out of each other's cache sets.
    rows = block + MOST_ROWS
    planes = (rows * round_up(channels, lanes), rows * panels.width)
    spread_pitch, product_pitch = ((ceil_divide(plane, 16) | 1) * 16 for plane in planes)
    before, inputs = fuse("before", work.before.map(without_group))
    after, others = fuse("after", work.after.map(without_group))
    context.steps.append(
        Step(
            winograd(patch, panels, channels % lanes > 0, before, after),
            grid,
            {
                "source": source,
                "target": target,
                "weights": weights,
                "zeros": zeros(channels * 4),
                "padding": (work.windows[0].before, work.windows[1].before),
                "patches": patches,
                "patches_per_image": per_image,
                "block": block,
                "depth": round_up(channels, UNROLL),
                "outputs": round_up(outputs, lanes),
                "pitches": (spread_pitch, block * lanes, product_pitch),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
            scratch=patch.points * (spread_pitch + product_pitch) * 4,
        )
    )
