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
from abut.kernels.tile import Panels
from abut.kernels.toom_cook import PRODUCT_COUNTS, Transform
from abut.kernels.winograd import UNROLL, Patch, tile_heights, winograd
from abut.lowering.context import Context, fuse, zeros
from abut.lowering.panels import choose_panels, packed
from abut.lowering.window import traffic

# The cost model, in cycles of one core.
_PRODUCTS_PER_CYCLE = 2  # vector multiply-adds
_TRANSFORM_CYCLES = 4.0  # for one vector at one point, in or out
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
        products = patches * points * channels * results / _PRODUCTS_PER_CYCLE
        streaming = points * channels * results * device.vector_bytes / _WEIGHT_BYTES_PER_CYCLE
        transforms = patches * points * (inputs + results) * transform_cycles
        return max(products, streaming) + min(products, streaming) / 4 + transforms

    costs: dict[Patch | None, float] = {
        None: cycles(math.prod(work.target.shape[:3]), height * width, 0)
    }
    for patch in itertools.starmap(Patch, itertools.product(*map(_transforms, work.windows))):
        # Beyond 6 by 6 a 3 by 3 window saves little more, and loses a digit of accuracy.
        if patch.points <= 36 or min(height, width) > 3:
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
    panels = choose_panels(outputs, device)
    weights = context.pack(work.weights, (patch, panels), lambda w: _transformed(w, patch, panels))
    per_image = _patches_per_image(target, patch)
    patches, panel_count = (
        target.shape[0] * math.prod(per_image),
        ceil_divide(outputs, panels.width),
    )

    # A block shares a core's cache with the weights if they fit. If they do not, it has to be
    # large enough for the products to hide the time that the weights take to arrive.
    tallest, *_, lowest = tile_heights(panels, panels.vectors)
    patch_bytes = patch.points * (round_up(channels, lanes) + panels.width) * 4
    room = device.core_cache * 3 // 4 - weights.nbytes
    largest = min(room // patch_bytes, 24) if room >= 12 * patch_bytes else 36
    blocks = ceil_divide(patches, largest // tallest * tallest)
    if panel_count < 2 * device.threads or patches > outputs // 2:
        blocks = round_up(blocks, device.threads)
    block = round_up(
        ceil_divide(patches, blocks), lowest if blocks <= 4 * device.threads else tallest
    )

    # Planes an odd number of cache lines apart stay out of each other's cache sets.
    rows = block + tallest
    planes = (rows * round_up(channels, lanes), rows * panels.width)
    spread_pitch, product_pitch = ((ceil_divide(plane, 16) | 1) * 16 for plane in planes)
    before, inputs = fuse("before", work.before.map(without_group))
    after, others = fuse("after", work.after.map(without_group))
    context.steps.append(
        Step(
            winograd(patch, panels, channels % lanes > 0, before, after),
            (ceil_divide(patches, block), panel_count),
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
