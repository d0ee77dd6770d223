"""The patches of Winograd convolution on the CPU: where they lie, and their three transforms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from abut.compute.product.tile import LINE
from abut.compute.strips import Fused, Fusion, Strip, row_at, strips
from abut.compute.winograd.toom_cook import Patch, Transform
from abut.lang import INDEX, Builder, Host, Pointer, Tensor, Value, minimum, select

MOST_PATCHES = 64  # in one block


class Task(NamedTuple):
    """A block of patches, with one group's input channels and one panel's outputs."""

    first: Value
    size: Value
    inputs: tuple[Value, Value]  # from, and up to
    outputs: tuple[Value, Value]


class Foresight:
    """While products are made, prefetches the block's outputs and the next block's inputs.

    The transforms do so little with each value that they would otherwise wait on memory. Each of a
    patch's first points stands for one of its pixels.
    """

    def __init__(
        self,
        k: Builder,
        patch: Patch,
        width: int,
        task: Task,
        before: Fusion,
        after: Fusion,
        is_last_panel: Value,
    ) -> None:
        self.k, self.patch, self.width, self.count = k, patch, width, task.size
        self.source, self.target, host = (
            k.reads("source", before.passing),
            k.writes("target", after.result.stored),
            Host(k),
        )
        self.inputs, self.outputs = (k.local(INDEX, MOST_PATCHES) for _ in range(2))
        (top, left), (down, across) = k.sizes("padding", 2), k.sizes("dilations", 2)
        for number, corner in corners(k, patch, task.first, task.size):
            self.outputs[number] = host.address(self.target.at(*corner) + task.outputs[0])
        for number, (image, y, x) in corners(k, patch, task.first + task.size, task.size):
            # The cells above and to the left were read for earlier patches.
            y, x = (
                y - top + down * (patch.down.size - 1),
                x - left + across * (patch.across.size - 1),
            )
            self.inputs[number] = host.address(self.source.at(image, y, x) + task.inputs[0])
        has_next = task.first + task.size < k.size("patches")
        self.channels = select(is_last_panel & has_next, task.inputs[1] - task.inputs[0], 0)

    def prefetch(self, point: Value, first_row: Value, height: int) -> None:
        k, host, across = self.k, Host(self.k), self.patch.across.outputs
        with k.when(point < self.patch.down.outputs * across):
            y, x = map(Value.__mul__, (point // across, point % across), k.sizes("dilations", 2))
            read, written = (
                y * tensor.stride(1) + x * tensor.stride(2) for tensor in (self.source, self.target)
            )
            for row in k.range(first_row, minimum(first_row + height, self.count)):
                for channel in range(0, self.width, LINE):
                    start = host.pointer(self.outputs[row], self.target.pointer.type)
                    host.prefetch(start + written + channel, level=2)
                for first in k.range(0, self.channels, LINE):
                    start = host.pointer(self.inputs[row], self.source.pointer.type)
                    host.prefetch(start + read + first, level=2)


def corners(
    k: Builder, patch: Patch, first: Value, count: Value
) -> Iterator[tuple[Value, list[Value]]]:
    """Each patch of a block: its number, and the (image, y, x) of its first output.

    With a dilation of d, a patch takes every d-th pixel, and d patches in a row interleave.
    """
    (down, across), dilations = k.sizes("patches_per_image", 2), k.sizes("dilations", 2)

    def start(number: Value, axis: int) -> Value:
        position = k.variable(number * patch[axis].outputs)
        with k.when(dilations[axis] > 1):
            position.value -= number % dilations[axis] * (patch[axis].outputs - 1)
        return position.value

    image, row, column = map(
        k.variable, (first // across // down, first // across % down, first % across)
    )
    for number in k.range(count):
        yield number, [image.value, start(row.value, 0), start(column.value, 1)]
        column.value += 1
        with k.when(column.value.equals(across)):
            column.value, row.value = 0, row.value + 1
            with k.when(row.value.equals(down)):
                row.value, image.value = 0, image.value + 1


def _store_planes(rows: Iterator[list[Value]], plane: Pointer, pitch: Value) -> None:
    for value in itertools.chain.from_iterable(rows):
        plane.store(0, value)
        plane += pitch


def spread_weights(
    patch: Patch, taps: Pointer, lanes: int, width: int, planes: Pointer, pitch: Value
) -> None:
    """Transforms one vector of outputs for one input channel. Its taps lie `width` apart."""
    window = (patch.down.size, patch.across.size)
    _store_planes(
        patch.apply(Transform.weigh, lambda tap: taps.load(tap * width, lanes), window),
        planes,
        pitch,
    )


def spread_inputs(
    k: Builder,
    patch: Patch,
    lanes: int,
    is_ragged: bool,
    before: Fusion,
    corner: list[Value],
    channels: tuple[Value, Value],
    spread: Pointer,
) -> None:
    host, source, (image, y, x) = Host(k), k.reads("source", before.passing), corner
    (top, left), (spread_pitch, vector_pitch) = k.sizes("padding", 2), k.sizes("pitches", 2)
    zeros = host.address(k.reads("zeros").pointer)
    # Made once for all the channels: the address of each cell, or of zeros for the padding.
    table, (down, across) = k.local(INDEX, patch.points + 16), k.sizes("dilations", 2)
    columns = k.iota(8 if patch.across.products <= 8 else 16) * across + (x - left)
    is_inside = (columns >= 0) & (columns < source.extent(2))
    offsets = columns * (source.stride(2) * before.passing.itemsize)
    for row in range(patch.down.products):
        source_y = y - top + down * row
        has_row = (source_y >= 0) & (source_y < source.extent(1))
        addresses = offsets + host.address(source.at(image, source_y))
        table.store(row * patch.across.products, select(is_inside & has_row, addresses, zeros))

    prologue, position = Fused(k, "before", before, 3), k.variable(0)
    for strip in strips(k, *channels, lanes, is_ragged):
        enter = prologue.on(strip)

        def cell(point: int, strip: Strip = strip, enter: Callable[..., Value] = enter) -> Value:
            value = strip.load(host.pointer(table[point], before.passing))
            if not before.formula.terms:
                return value
            is_real = table[point].differs(zeros)
            is_real = is_real if strip.mask is None else strip.mask & is_real
            return select(is_real, enter(value, Tensor.at), 0.0)

        _store_planes(patch.apply(Transform.spread, cell), spread + position.value, spread_pitch)
        position.value += vector_pitch


def collect_outputs(
    k: Builder, patch: Patch, after: Fusion, corner: list[Value], strip: Strip, products: Pointer
) -> None:
    target, (image, top, left), pitch = (
        k.writes("target", after.result.stored),
        corner,
        k.sizes("pitches", 3)[2],
    )
    leave = Fused(k, "after", after, 3).on(strip)

    def product(point: int) -> Value:
        return (products + strip.start).load(pitch * point, strip.lanes)

    down, across = k.sizes("dilations", 2)
    for row, values in enumerate(patch.apply(Transform.collect, product)):
        with k.when((y := top + down * row) < target.extent(1)):
            for column, value in enumerate(values):
                with k.when((x := left + across * column) < target.extent(2)):
                    strip.store(target.at(image, y, x), leave(value, row_at(image, y, x)))
