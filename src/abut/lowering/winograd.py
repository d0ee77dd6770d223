"""Decides where Winograd convolution pays, and lowers it."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from abut.core.move import Move
from abut.core.operations import Convolution, Window
from abut.core.spec import FLOAT32, Array, ceil_divide, round_up
from abut.core.step import Step
from abut.core.target import Target
from abut.core.view import View
from abut.kernels.patches import Patch
from abut.kernels.tile import MOST_ROWS, Panels
from abut.kernels.toom_cook import PRODUCT_COUNTS, Transform
from abut.kernels.winograd import CHUNK, TILE_HEIGHTS, UNROLL, Method, winograd
from abut.lowering.context import Context, fuse, zeros
from abut.lowering.panels import packed
from abut.lowering.sharing import PRODUCTS_PER_CYCLE, Product, odd_lines, share
from abut.lowering.window import traffic

# The cost model, in cycles of one core.
_TRANSFORM_CYCLES = 4  # for one vector at one point, in or out
_WEIGHT_CYCLES = 4  # to transform one vector of weights for one point
_MEMORY_BYTES_PER_CYCLE = 12  # for all threads together; weights seldom stay in any cache
_LEAST_BYTES_PER_CYCLE = 4  # for one of many threads
_LARGEST_BLOCK = 36


def choose_method(work: Convolution, device: Target) -> Method | None:
    """The method that costs least, or None if that is direct convolution."""
    groups, height, width, channels, _ = work.weights.shape
    is_plain = all(window.stride == window.dilation == 1 for window in work.windows)
    is_constant = work.weights.buffer.constant is not None
    if groups > 1 or height * width == 1 or channels < 8 or not (is_plain and is_constant):
        return None
    methods = [
        Method(Patch(down, across), transforms_weights)
        for down, across in itertools.product(*map(_transforms, work.windows))
        # Rounding errors along the two axes multiply, so only a lone axis goes past six products.
        if min(height, width) == 1 or down.products == across.products <= 6
        for transforms_weights in (False, True)
    ]
    return min([None, *methods], key=lambda method: _cycles(work, method, device))


def _cycles(work: Convolution, method: Method | None, device: Target) -> float:
    """Summed over the threads."""
    _, height, width, channels, outputs = work.weights.shape
    inputs, results = ceil_divide(channels, device.lanes), ceil_divide(outputs, device.lanes)
    rows, points = math.prod(work.target.shape[:3]), height * width
    if method is not None:
        rows = work.target.shape[0] * math.prod(_patches_per_image(work.target, method.patch))
        points = method.patch.points
    # Threads that cannot have outputs of their own share the rows, and each reads every weight.
    sharers = ceil_divide(device.threads, ceil_divide(results, 2))
    vectors = channels * results  # of weights, for one point
    working = round_up(rows, 2 * sharers) * points * vectors / PRODUCTS_PER_CYCLE
    transforms = 0.0 if method is None else rows * points * (inputs + results) * _TRANSFORM_CYCLES
    if method is not None and method.transforms_weights:
        blocks = max(ceil_divide(rows, _LARGEST_BLOCK), sharers)
        transforms += blocks * points * vectors * _WEIGHT_CYCLES
        points = height * width
    rate = max(_MEMORY_BYTES_PER_CYCLE / device.threads, _LEAST_BYTES_PER_CYCLE)
    rate = min(rate, _MEMORY_BYTES_PER_CYCLE / sharers)
    fetching = points * vectors * device.vector_bytes / rate
    return max(working, fetching) + min(working, fetching) / 4 + transforms


def _transforms(window: Window) -> list[Transform]:
    if window.size == 1:
        return [Transform(1, 1)]
    counts = (count for count in PRODUCT_COUNTS if count > window.size)
    return [Transform(count + 1 - window.size, window.size) for count in counts]


def _patches_per_image(target: View, patch: Patch) -> tuple[int, int]:
    _, height, width, *_ = target.shape
    return ceil_divide(height, patch.down.outputs), ceil_divide(width, patch.across.outputs)


def _arranged(weights: Array, method: Method, panels: Panels) -> Array:
    (_, _, _, channels, outputs), patch = weights.shape, method.patch
    taps = np.zeros((patch.taps, round_up(channels, UNROLL), outputs), FLOAT32)
    taps.reshape(*weights.shape[1:3], -1, outputs)[:, :, :channels] = weights[0]
    if method.transforms_weights:
        return packed(taps.swapaxes(0, 1)[None], panels)
    matrix = np.kron(patch.down.weight_matrix(), patch.across.weight_matrix()).astype(FLOAT32)
    return packed((matrix @ taps.reshape(patch.taps, -1)).reshape(1, -1, outputs), panels)


def lower_winograd(context: Context, work: Convolution, method: Method) -> None:
    def without_group(view: View) -> View:
        return view.restride(view.shape[:3] + view.shape[4:], view.strides[:3] + view.strides[4:])

    device, lanes, patch = context.device, context.device.lanes, method.patch
    source, target = without_group(work.source), without_group(work.target)
    _, height, width, channels, outputs = work.weights.shape
    per_image = _patches_per_image(target, patch)
    patches = target.shape[0] * math.prod(per_image)

    # A block shares a core's cache with the weights if they fit. If they do not, it has to be
    # large enough for the products to hide the time that the weights take to arrive.
    patch_bytes = patch.points * (round_up(channels, lanes) + min(outputs, 4 * lanes)) * 4
    room = device.core_cache * 3 // 4 - patch.points * channels * outputs * 4
    most = min(room // patch_bytes, 24) if room >= 12 * patch_bytes else _LARGEST_BLOCK
    product = Product(patches, 1, outputs, most, _TRANSFORM_CYCLES / lanes, TILE_HEIGHTS)
    panels, block, grid = share(product, device)
    weights = context.pack(work.weights, (method, panels), lambda w: _arranged(w, method, panels))

    rows = block + MOST_ROWS
    planes = (rows * round_up(channels, lanes), rows * panels.width, CHUNK * panels.width)
    spread_pitch, product_pitch, weight_pitch = map(odd_lines, planes)
    before, inputs = fuse("before", work.before.map(without_group))
    after, others = fuse("after", work.after.map(without_group))
    context.steps.append(
        Step(
            winograd(method, panels, channels % lanes > 0, before, after),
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
                "weight_pitch": weight_pitch,
                "depth": round_up(channels, UNROLL),
                "outputs": round_up(outputs, lanes),
                "pitches": (spread_pitch, block * lanes, product_pitch),
                **inputs,
                **others,
            },
            traffic=traffic(source, target, work.after) + weights.nbytes,
            flops=2 * target.size * height * width * channels,
            scratch=patch.points
            * (spread_pitch + product_pitch + weight_pitch * method.transforms_weights)
            * 4,
        )
    )


def with_phases_as_channels(context: Context, work: Convolution) -> Convolution:
    """Makes a wide window of stride 2 over an image's few channels one of stride 1 over more.

    Winograd then serves it. The price is a copy of the image, which is small beside the result.
    """
    images, height, width, groups, channels = work.source.shape
    is_wide = all(
        w.size >= 5 and w.stride == 2 and w.dilation == 1 and w.before >= 0 for w in work.windows
    )
    if not is_wide or groups > 1 or height % 2 or width % 2 or work.weights.buffer.constant is None:
        return work
    fronts = [window.before % 2 for window in work.windows]
    down, across = (
        Window(ceil_divide(front + window.size, 2), before=ceil_divide(window.before, 2))
        for front, window in zip(fronts, work.windows, strict=True)
    )

    def by_phase(weights: Array) -> Array:
        ends = [
            2 * new.size - front - old.size
            for new, front, old in zip((down, across), fronts, work.windows, strict=True)
        ]
        even = np.pad(weights[0], [*zip(fronts, ends, strict=True), (0, 0), (0, 0)])
        split = even.reshape(down.size, 2, across.size, 2, channels, -1).transpose(0, 2, 4, 1, 3, 5)
        return split.reshape(1, down.size, across.size, 4 * channels, -1)

    source = View.dense((images, height // 2, width // 2, 1, 4 * channels), FLOAT32)
    phases = work.source.regroup((images, height // 2, 2, width // 2, 2, channels)).transpose(
        (0, 1, 3, 5, 2, 4)
    )
    context.move([Move(phases, source.regroup(phases.shape))])
    weights = context.pack(work.weights, ("phases", *fronts), by_phase)
    return replace(work, source=source, weights=weights, windows=(down, across))
