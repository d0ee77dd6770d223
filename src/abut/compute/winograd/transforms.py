"""The patches of Winograd convolution on the CPU: where they lie, and their three transforms."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from abut.compute.product.tile import LINE
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at, strips
from abut.compute.winograd.toom_cook import Patch, Transform
from abut.lang import INDEX, Builder, Cpu, Expr, KernelView, Pointer, minimum, select

MOST_PATCHES = 64  # in one block


class Task(NamedTuple):
    """A block of patches, with one group's input channels and one panel's outputs."""

    first: Expr
    size: Expr
    inputs: tuple[Expr, Expr]  # from, and up to
    outputs: tuple[Expr, Expr]


class PatchPrefetcher:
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
        before: ChainForm,
        after: ChainForm,
        is_last_panel: Expr,
    ) -> None:
        self.k, self.patch, self.width, self.count = k, patch, width, task.size
        self.source, self.target, cpu = (
            k.reads("source", before.passing),
            k.writes("target", after.result.stored),
            Cpu(k),
        )
        self.inputs, self.outputs = (k.local(INDEX, MOST_PATCHES) for _ in range(2))
        (top, left), (down, across) = k.sizes("padding", 2), k.sizes("dilations", 2)
        for number, corner in corners(k, patch, task.first, task.size):
            self.outputs[number] = cpu.address(self.target.at(*corner) + task.outputs[0])
        for number, (image, y, x) in corners(k, patch, task.first + task.size, task.size):
            # The cells above and to the left were read for earlier patches.
            y, x = (
                y - top + down * (patch.down.size - 1),
                x - left + across * (patch.across.size - 1),
            )
            self.inputs[number] = cpu.address(self.source.at(image, y, x) + task.inputs[0])
        has_next = task.first + task.size < k.size("patches")
        self.channels = select(is_last_panel & has_next, task.inputs[1] - task.inputs[0], 0)

    def prefetch(self, point: Expr, first_row: Expr, height: int) -> None:
        k, cpu, across = self.k, Cpu(self.k), self.patch.across.outputs
        with k.when(point < self.patch.down.outputs * across):
            y, x = map(Expr.__mul__, (point // across, point % across), k.sizes("dilations", 2))
            read, written = (
                y * tensor.stride(1) + x * tensor.stride(2) for tensor in (self.source, self.target)
            )
            for row in k.range(first_row, minimum(first_row + height, self.count)):
                for channel in range(0, self.width, LINE):
                    start = cpu.pointer(self.outputs[row], self.target.pointer.type)
                    cpu.prefetch(start + written + channel, level=2)
                for first in k.range(0, self.channels, LINE):
                    start = cpu.pointer(self.inputs[row], self.source.pointer.type)
                    cpu.prefetch(start + read + first, level=2)


def corners(
    k: Builder, patch: Patch, first: Expr, count: Expr
) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each patch of a block: its number, and the (image, y, x) of its first output.

    With a dilation of d, a patch takes every d-th pixel, and d patches in a row interleave.
    """
    (down, across), dilations = k.sizes("patches_per_image", 2), k.sizes("dilations", 2)

    def start(number: Expr, axis: int) -> Expr:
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


def _store_planes(rows: Iterator[list[Expr]], plane: Pointer, pitch: Expr) -> None:
    for value in itertools.chain.from_iterable(rows):
        plane.store(0, value)
        plane += pitch


def transform_weights(
    patch: Patch, taps: Pointer, lanes: int, width: int, planes: Pointer, pitch: Expr
) -> None:
    """Transforms one vector of outputs for one input channel. Its taps lie `width` apart."""
    window = (patch.down.size, patch.across.size)
    _store_planes(
        patch.apply(Transform.of_weights, lambda tap: taps.load(tap * width, lanes), window),
        planes,
        pitch,
    )


def transform_inputs(
    k: Builder,
    patch: Patch,
    lanes: int,
    is_ragged: bool,
    before: ChainForm,
    corner: list[Expr],
    channels: tuple[Expr, Expr],
    inputs: Pointer,
) -> None:
    cpu, source, (image, y, x) = Cpu(k), k.reads("source", before.passing), corner
    (top, left), (input_pitch, vector_pitch) = k.sizes("padding", 2), k.sizes("pitches", 2)
    zeros = cpu.address(k.reads("zeros").pointer)
    # Made once for all the channels: the address of each cell, or of zeros for the padding.
    table, (down, across) = k.local(INDEX, patch.points + 16), k.sizes("dilations", 2)
    columns = k.iota(8 if patch.across.products <= 8 else 16) * across + (x - left)
    is_inside = (columns >= 0) & (columns < source.extent(2))
    offsets = columns * (source.stride(2) * before.passing.itemsize)
    for row in range(patch.down.products):
        source_y = y - top + down * row
        has_row = (source_y >= 0) & (source_y < source.extent(1))
        addresses = offsets + cpu.address(source.at(image, source_y))
        table.store(row * patch.across.products, select(is_inside & has_row, addresses, zeros))

    prologue, position = KernelChain(k, "before", before, 3), k.variable(0)
    for strip in strips(k, *channels, lanes, is_ragged):
        enter = prologue.on(strip)

        def cell(point: int, strip: Strip = strip, enter: Callable[..., Expr] = enter) -> Expr:
            value = strip.load(cpu.pointer(table[point], before.passing))
            if not before.formula.terms:
                return value
            is_real = table[point].differs(zeros)
            is_real = is_real if strip.mask is None else strip.mask & is_real
            return select(is_real, enter(value, KernelView.at), 0.0)

        _store_planes(patch.apply(Transform.of_inputs, cell), inputs + position.value, input_pitch)
        position.value += vector_pitch


def transform_outputs(
    k: Builder, patch: Patch, after: ChainForm, corner: list[Expr], strip: Strip, products: Pointer
) -> None:
    target, (image, top, left), pitch = (
        k.writes("target", after.result.stored),
        corner,
        k.sizes("pitches", 3)[2],
    )
    leave = KernelChain(k, "after", after, 3).on(strip)

    def product(point: int) -> Expr:
        return (products + strip.start).load(pitch * point, strip.lanes)

    down, across = k.sizes("dilations", 2)
    for row, values in enumerate(patch.apply(Transform.of_outputs, product)):
        with k.when((y := top + down * row) < target.extent(1)):
            for column, value in enumerate(values):
                with k.when((x := left + across * column) < target.extent(2)):
                    strip.store(target.at(image, y, x), leave(value, row_at(image, y, x)))
