"""The tables of addresses through which the CPU's direct kernels reach a block of pixels.

They are made once for each block, so any strides serve and padding is the address of some zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from abut.compute.product.tile import MOST_ROWS, Sums
from abut.compute.strips import ChainForm, KernelChain, row_at, strips, windows
from abut.lang import F32, INDEX, Builder, Cpu, Expr, KernelView, Pointer, minimum, select

_ADDRESSES = 8  # made at a time
TABLE_SLACK = MOST_ROWS + 4  # entries past a block's end, for a tile or a vector that overhangs


class Tables:
    """In scratch: a table for each tensor in `written`, then one for each tap of the window."""

    def __init__(self, k: Builder, before: ChainForm, after: ChainForm) -> None:
        self.k, self.before, self.block = k, before, k.size("block")
        self.source = k.reads("source", before.passing)
        self.target = k.writes("target", after.result.stored)
        self.epilogue = KernelChain(k, "after", after, 4)
        self.written = [self.target, *self.epilogue.varying]
        self.taps = windows(k)[0].size * windows(k)[1].size
        self.start, self.pitch = Cpu(k).scratch(INDEX), self.block + TABLE_SLACK
        self.zeros = Cpu(k).address(k.reads("zeros").pointer)

    def of(self, tensor: KernelView) -> Pointer:
        return self.start + self.pitch * self.written.index(tensor)

    def of_tap(self, tap: Expr | int) -> Pointer:
        return self.start + self.pitch * (tap + len(self.written))

    def make(self, index: Expr, lanes: int = 0) -> Expr:
        """For a block, unless the thread's last task had the same. Gives its number of pixels.

        With `lanes`, any prologue is applied in scratch, and the tables point at the results.
        """
        k, memo, target = self.k, Cpu(self.k).memo(), self.target
        pixels = target.extent(0) * target.extent(1) * target.extent(2)
        count = minimum(self.block, pixels - index * self.block)
        with k.when(memo[0].differs(index)):
            memo[0] = index
            self._fill(index * self.block, count)
            if self.before.formula.terms and lanes:
                self._stage(count, lanes)
            # A tile that overhangs the block then only writes the last pixel again.
            for number in k.range(self.taps + len(self.written)):
                table = self.start + self.pitch * number
                table.store(count, table[count - 1].splat(TABLE_SLACK))
        return count

    def write(
        self, sums: Sums, first: Expr, group: Expr | int, first_output: Expr, masked: int
    ) -> None:
        """Takes a tile through the epilogue to the target."""
        k, outlets = self.k, sums.outlets(first_output, self.target.extent(4), masked)
        leaves = [self.epilogue.on(strip, row_at(0, 0, 0, group)) for strip in outlets]
        for row, totals in enumerate(sums.rows):
            found = {
                tensor: Cpu(k).pointer(self.of(tensor)[first + row], tensor.pointer.type)
                + tensor.stride(3) * group
                for tensor in self.written
            }
            for strip, leave, total in zip(outlets, leaves, totals, strict=True):
                strip.store(found[self.target], leave(total.value, found.__getitem__))

    def _fill(self, first: Expr, count: Expr) -> None:
        k, cpu, source = self.k, Cpu(self.k), self.source
        (height, y_stride, y_dilation, top), (width, x_stride, x_dilation, left) = windows(k)

        def ramp(step: Expr) -> Callable[[Expr, Expr], Expr]:
            """Gives start + (index + 0, 1, 2, ...) * step, with no vector product in the loop."""
            steps = k.iota(_ADDRESSES) * step
            return lambda start, index: steps + (start + index * step)

        ramps = {
            tensor: ramp(tensor.stride(2) * tensor.pointer.type.itemsize) for tensor in self.written
        }
        source_ramp = ramp(source.stride(2) * x_stride * source.pointer.type.itemsize)
        column_ramp = ramp(x_stride)
        for entry, length, image, y, x in _runs(k, self.target, first, count):
            for tensor in self.written:
                start = cpu.address(tensor.at(image, y, x))
                for index in k.range(0, length, _ADDRESSES):
                    self.of(tensor).store(entry + index, ramps[tensor](start, index))
            for row in k.range(height):
                source_y = y * y_stride + row * y_dilation - top
                columns_inside = select(
                    (source_y >= 0) & (source_y < source.extent(1)), source.extent(2), 0
                )
                for column in k.range(width):
                    source_x = x * x_stride + column * x_dilation - left
                    start = cpu.address(source.at(image, source_y, source_x))
                    table = self.of_tap(row * width + column) + entry
                    for index in k.range(0, length, _ADDRESSES):
                        columns = column_ramp(source_x, index)
                        is_inside = (columns >= 0) & (columns < columns_inside)
                        table.store(index, select(is_inside, source_ramp(start, index), self.zeros))

    def _stage(self, count: Expr, lanes: int) -> None:
        k, cpu, before = self.k, Cpu(self.k), self.before
        prologue, channels = KernelChain(k, "before", before, 4), self.source.extent(4)
        staged, pitch = cpu.scratch(F32) + k.size("staged_start"), k.size("staged_pitch")
        for tap in k.range(self.taps):
            for entry in k.range(count):
                address, row = self.of_tap(tap)[entry], staged + (tap * count + entry) * pitch
                with k.when(address.differs(self.zeros)):
                    self.of_tap(tap)[entry] = cpu.address(row)
                    for strip in strips(k, k.constant(0, INDEX), channels, lanes, True):
                        value = strip.load(cpu.pointer(address, before.passing))
                        strip.store(row, prologue.on(strip)(value, KernelView.at))


def _runs(k: Builder, target: KernelView, first: Expr, count: Expr) -> Iterator[list[Expr]]:
    """Each run of a block's pixels that lies in one row: (first entry, length, image, y, x)."""
    height, width = target.extent(1), target.extent(2)
    line = first // width
    entry, x = k.variable(0), k.variable(first - line * width)
    image, y = k.variable(line // height), k.variable(line % height)
    with k.loop():
        length = minimum(count - entry.value, width - x.value)
        yield [entry.value, length, image.value, y.value, x.value]
        entry.value += length
        k.leave(entry.value >= count)
        wraps = (y.value + 1).equals(height)
        image.value, y.value, x.value = (
            image.value + wraps.cast(INDEX),
            select(wraps, 0, y.value + 1),
            0,
        )
