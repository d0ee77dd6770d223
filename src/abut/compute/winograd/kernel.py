"""Winograd convolution on the CPU.

The image is cut into patches, and a task takes a block of them against one panel of weights: the
input transform (once for each block), a small matrix product for each point, then the output
transform with the epilogue. What lies between the three stays in the thread's scratch.
"""

from __future__ import annotations

from typing import NamedTuple

from abut.compute.product.tile import LINE, Panels, WeightPrefetcher, new_sums, row_tiles
from abut.compute.strips import ChainForm, strips
from abut.compute.winograd.toom_cook import Patch
from abut.compute.winograd.transforms import (
    PatchPrefetcher,
    Task,
    corners,
    transform_inputs,
    transform_outputs,
    transform_weights,
)
from abut.lang import F32, Builder, Cpu, Expr, Pointer, kernel, minimum

TILE_HEIGHTS = 3
UNROLL = 2  # input channels are padded to a multiple of this
CHUNK = 64  # input channels whose weights are transformed at a time


class Variant(NamedTuple):
    patch: Patch
    # Transformed weights are up to four times the size. Where few patches share them, transforming
    # them again in every run takes less time than fetching them.
    transforms_weights: bool


@kernel
def winograd(
    k: Builder,
    variant: Variant,
    panels: Panels,
    is_ragged: bool,
    before: ChainForm,
    after: ChainForm,
) -> None:
    """Views are (image, y, x, channel).

    A group's weights are (panel, point, channel, lane), or if raw (panel, channel, tap, lane).
    In scratch, `inputs` is (point, vector of channels, patch, lane) and `products` is
    (point, patch, panel's lane).
    """
    cpu, patch, lanes, block = Cpu(k), variant.patch, panels.lanes, k.size("block")
    input_pitch, _, product_pitch = k.sizes("pitches", 3)
    inputs = cpu.scratch(F32)
    products = inputs + input_pitch * patch.points
    scratch = _Scratch(inputs, products, products + product_pitch * patch.points)
    channels, outputs = k.sizes("group_channels", 2)

    for index, group, panel in k.tasks(3):
        first, before_panel = index * block, panel * panels.width
        first_output = group * outputs + before_panel
        task = Task(
            first,
            minimum(block, k.size("patches") - first),
            (group * channels, (group + 1) * channels),
            (first_output, first_output + minimum(panels.width, outputs - before_panel)),
        )
        with k.when(cpu.memo()[0].differs(index * k.grid(1) + group)):
            cpu.memo()[0] = index * k.grid(1) + group
            for number, corner in corners(k, patch, first, task.size):
                transform_inputs(
                    k, patch, lanes, is_ragged, before, corner, task.inputs, inputs + number * lanes
                )

        prefetcher = PatchPrefetcher(
            k, patch, panels.width, task, before, after, (panel + 1).equals(k.grid(2))
        )
        planes = patch.taps if variant.transforms_weights else patch.points
        weights = k.reads("weights").at(group) + before_panel * k.size("depth") * planes
        # A last vector that is partly used counts as a whole one here.
        for vectors, _ in panels._replace(is_ragged=False).shapes(
            k, outputs - before_panel + (lanes - 1)
        ):
            _multiply(k, variant, panels, vectors, weights, task.size, scratch, prefetcher)

        for number, corner in corners(k, patch, first, task.size):
            results = products + (number * panels.width - first_output)
            for strip in strips(k, *task.outputs, lanes, panels.is_ragged):
                transform_outputs(k, patch, after, corner, strip, results)


class _Scratch(NamedTuple):
    inputs: Pointer
    products: Pointer
    weights: Pointer  # a chunk of them, transformed


def _multiply(
    k: Builder,
    variant: Variant,
    panels: Panels,
    vectors: int,
    weights: Pointer,
    count: Expr,
    scratch: _Scratch,
    prefetcher: PatchPrefetcher,
) -> None:
    """For each point, `count` rows of transformed inputs times a panel that is `vectors` wide."""
    patch, depth, lanes = variant.patch, k.size("depth"), panels.lanes
    width = vectors * lanes
    input_pitch, vector_pitch, product_pitch = k.sizes("pitches", 3)
    heights = panels.heights(vectors, TILE_HEIGHTS)
    tiles = (count + (heights[0] - 1)) // heights[0]
    chunk = k.constant(CHUNK, depth.type) if variant.transforms_weights else depth
    lines = 1 if variant.transforms_weights else -(-width // (2 * LINE))

    for first in k.range(0, depth, chunk):
        channels = minimum(depth - first, chunk)
        if variant.transforms_weights:
            planes, pitch = scratch.weights, k.size("weight_pitch")
            size = patch.taps * width
            for channel in k.range(channels):
                for lane in k.range(0, width, lanes):
                    taps = weights + ((first + channel) * size + lane)
                    transform_weights(
                        patch, taps, lanes, width, planes + (channel * width + lane), pitch
                    )
            following = weights + (first + channels) * size
            lookahead = WeightPrefetcher(
                k, following, chunk * size, tiles * channels * patch.points
            )
        else:
            planes, pitch = weights, depth * width
            lookahead = WeightPrefetcher(k, planes + pitch, pitch, tiles * depth)

        for point in k.range(patch.points):
            for first_row, height in row_tiles(k, count, heights):
                sums = new_sums(k, height, vectors, panels)
                results = scratch.products + (point * product_pitch + first_row * panels.width)
                with k.when(first + channels >= depth):
                    prefetcher.prefetch(point, first_row, height)
                if variant.transforms_weights:
                    with k.when(first > 0):
                        sums.load(results, panels.width)
                cells = k.variable(
                    point * input_pitch + first // lanes * vector_pitch + first_row * lanes
                )
                for start in k.range(0, channels, lanes):
                    rows = [scratch.inputs + cells.value + row * lanes for row in range(height)]
                    vector_weights = planes + (point * pitch + start * width)
                    for pair in k.range(0, minimum(channels - start, lanes), UNROLL):
                        for lane in (pair + extra for extra in range(0, UNROLL, sums.depth)):
                            sums.add(rows, lane, vector_weights + lane * width)
                            for _ in range(sums.depth):
                                lookahead.advance(lines)
                    cells.value += vector_pitch
                sums.finish()
                sums.store(results, panels.width)
