"""Stages what a block of outputs reads: as the dot instruction's operands, and with its padding.

Pixels lie `pitch` apart, so the taps in one row of a window are a single run of terms, whatever the
number of channels. Rows lie in a plane for each phase of the stride, so that AMX finds the windows
of a whole block evenly spaced. Weights of zero meet whatever lies between and after the channels.
Among floats that could be NaN, so there the gaps hold zeros, and a run ends with its last pixel.
"""

from __future__ import annotations

from typing import NamedTuple

from abut.compute.map.functions import evaluate
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at, strips, windows
from abut.lang import INDEX, Builder, Cpu, Expr, Pointer, maximum, minimum, select

SLACK = 256  # elements after each plane, for vectors that overshoot
_FILL_LANES = 64


class StagedForm(NamedTuple):
    lanes: int
    planes: int  # the channels of an image that keeps them apart, or 0 if lanes follow channels
    before: ChainForm  # which gives operands
    padding: ChainForm  # makes an operand of the argument `zero`
    gap: int  # zeros that follow the channels of each pixel


class Rectangle(NamedTuple):
    """A rectangle of the target."""

    image: Expr
    top: Expr
    left: Expr
    group: Expr
    height: Expr
    width: Expr


class Staged:
    def __init__(self, k: Builder, staging: StagedForm) -> None:
        self.k, self._staging = k, staging
        self.start = Cpu(k).scratch(staging.before.result.type) + k.size("patch_start")
        self.pitch, self.row_pitch, self._plane_pitch = k.sizes("pitches", 3)

    def row_offset(self, row: Expr) -> Expr:
        stride = windows(self.k)[0].stride
        return row % stride * self._plane_pitch + row // stride * self.row_pitch

    def stage(self, block: Rectangle) -> None:
        k, (down, across) = self.k, windows(self.k)
        source = k.reads("source", self._staging.before.passing)
        top, left = (
            block.top * down.stride - down.before,
            block.left * across.stride - across.before,
        )
        rows = (block.height - 1) * down.stride + (down.size - 1) * down.dilation + 1
        columns = (block.width - 1) * across.stride + (across.size - 1) * across.dilation + 1
        first = minimum(maximum(-left, 0), columns)
        last = maximum(minimum(source.extent(2) - left, columns), first)
        for row in k.range(rows):
            line, y = self.start + self.row_offset(row), top + row
            stop = select((y >= 0) & (y < source.extent(1)), last, first)
            self._pad(line, first)
            copy = self._copy_planes if self._staging.planes else self._copy_pixels
            pixels = source.at(block.image, y, left + first, block.group)
            copy(pixels, line + first * self.pitch, stop - first, block.group)
            self._pad(line + stop * self.pitch, columns - stop)

    def _zero(self) -> Expr:
        padding = self._staging.padding
        return evaluate(padding.formula, [self.k.reads("zero", padding.passing).pointer[0]])

    def _pad(self, start: Pointer, pixels: Expr) -> None:
        zero = self._zero()
        for offset in self.k.range(0, pixels * self.pitch, _FILL_LANES):
            start.store(offset, zero.splat(_FILL_LANES))

    def _copy_pixels(self, pixels: Pointer, line: Pointer, count: Expr, group: Expr) -> None:
        k, (lanes, _, before, _, gap) = self.k, self._staging
        source, prologue = k.reads("source", before.passing), KernelChain(k, "before", before, 4)
        for x in k.range(count) if gap else ():
            line.store(x * self.pitch + source.extent(4), self._zero().splat(gap))
        for channel in k.range(0, source.extent(4), lanes):
            # The last strip overlaps the one before, since masks on bytes are slow without AVX-512.
            strip = Strip(k, minimum(channel, source.extent(4) - lanes), lanes)
            enter = prologue.on(strip, row_at(0, 0, 0, group))
            for x in k.range(count):
                value = enter(strip.load(pixels + x * source.stride(2)), row_at())
                strip.store(line + x * self.pitch, value)

    def _copy_planes(self, pixels: Pointer, line: Pointer, count: Expr, group: Expr) -> None:
        """The operands of the prologue are scalars."""
        k, (lanes, planes, before, _, gap) = self.k, self._staging
        source, prologue = k.reads("source", before.passing), KernelChain(k, "before", before, 4)
        enter, pitch = prologue.on(Strip(k, k.constant(0, INDEX), lanes)), planes + gap
        for strip in strips(k, k.constant(0, INDEX), count, lanes, True):
            rows = (pixels + source.stride(4) * plane for plane in range(planes))
            parts = [enter(strip.load(row), row_at()) for row in rows]
            parts += [self._zero().splat(lanes)] * (4 - planes)
            low, high = (parts[n].shuffle(range(2 * lanes), parts[n + 1]) for n in (0, 2))
            order = [n % pitch * lanes + n // pitch for n in range(pitch * lanes)]
            line.store(strip.start * pitch, low.shuffle(order, high))
