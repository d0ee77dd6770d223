"""Convolutions and matrix products on a GPU, as one product of pixels by weights.

A group makes a tile of pixels by outputs. In each round it brings a part of the reduction into
shared memory, and asks for the next part before it multiplies, so that the two overlap. A small
map has too few tiles to fill a GPU, so the threads of a group can also split each part.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from abut.compute.digits import digits, divide
from abut.compute.map.functions import evaluate
from abut.compute.product.gpu_pixels import LANES, corner_of, offset_of, position_of
from abut.compute.strips import Access, ChainForm, KernelChain, Strip, row_at, windows
from abut.lang import (
    BOOL,
    F32,
    I8,
    I32,
    U8,
    Builder,
    Expr,
    Pointer,
    Type,
    Variable,
    dot,
    fma,
    kernel,
    minimum,
    select,
)

_MOST_PARTIAL_SUMS = 16  # that one thread puts into shared memory at a time


class Tile(NamedTuple):
    rows: int  # pixels
    columns: int  # outputs
    own_rows: int  # of one thread
    own_columns: int
    slices: int  # threads that add up different parts of the same sum
    depth: int  # terms of the sum in a round

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns) * self.slices

    @property
    def pitch(self) -> int:
        """Of a pixel in shared memory. The odd vector keeps rows out of each other's banks."""
        return self.depth + LANES

    @property
    def rows_at_once(self) -> int:
        """How many of its own rows a thread hands over at a time, when the sums are done."""
        return min(self.own_rows, _MOST_PARTIAL_SUMS // self.own_columns)

    @property
    def shared_floats(self) -> int:
        operands = self.rows * self.pitch + self.depth * self.columns
        return max(operands, self.threads * self.rows_at_once * self.own_columns)


class Packing(NamedTuple):
    """Of a product of bytes, whose terms are words of four channels."""

    is_single: bool  # the source's channels are read one by one, and packed after the prologue
    zero: Type


class BitFields(NamedTuple):
    """Of weights that are a few bits of a word each, with a scale for each block of terms."""

    bits: int
    block: int
    zero: Type | None  # or else each is the middle of the range


class Form(NamedTuple):
    has_window: bool  # if not, each view has all its pixels in one row
    spacing: str  # of the source's channels, as in `Access`
    has_ragged_channels: bool
    has_ragged_outputs: bool
    has_finite_weights: bool  # in their last row, for certain
    stored: Type = F32  # of the weights
    packing: Packing | None = None
    fields: BitFields | None = None
    may_flush: bool = False  # subnormal weights, which are in the precision that was asked for

    @property
    def type(self) -> Type:
        """Of the terms and the sums."""
        return I32 if self.packing else F32


@kernel
def convolve(k: Builder, tile: Tile, form: Form, before: ChainForm, after: ChainForm) -> None:
    """Views are (image, y, x, group, channel); weights are (group, tap and channel, output).

    A sum has `terms`, which count the padding of each tap's channels. The weights may lack that of
    the last tap.
    """
    target, epilogue = k.writes("target", after.result.stored), KernelChain(k, "after", after, 4)
    shared, terms = k.shared(form.type, tile.shared_floats), k.size("terms")
    across, down = tile.columns // tile.own_columns, tile.rows // tile.own_rows
    weights_feed = _BlockWeights if form.fields else _Weights

    for (group, row_tile, column_tile), thread in k.groups(3, tile.threads):
        top, left = row_tile * tile.rows, column_tile * tile.columns
        feeds = (
            _Pixels(k, tile, form, before, shared, thread, group, top),
            weights_feed(k, tile, form, shared + tile.rows * tile.pitch, thread, group, left),
        )
        for feed in feeds:
            feed.fetch(0)
        # Asked for now, a bias has arrived by the time that it is needed.
        first_row, vector = divide(thread, tile.columns // LANES)
        column = left + vector * LANES
        last = (target.extent(4) - 1) & -LANES
        strip = Strip.masked_if(
            form.has_ragged_outputs, k, minimum(column, last), target.extent(4), LANES
        )
        leave = epilogue.on(strip, row_at(0, 0, 0, group))

        own_slice, own_row, own_vector = digits(thread, [down, across])
        vectors = range(tile.own_columns // LANES)
        sums = [
            [k.variable(0, form.type.vector(LANES)) for _ in vectors] for _ in range(tile.own_rows)
        ]
        pixels = feeds[0].staged + (own_row * tile.pitch + own_slice * LANES)
        weights = feeds[1].staged + (own_slice * tile.columns + own_vector) * LANES
        for start in k.range(0, terms, tile.depth):
            for feed in feeds:
                feed.stage()
            k.barrier()
            with k.when(start + tile.depth < terms):
                for feed in feeds:
                    feed.fetch(start + tile.depth)
            _multiply(tile, sums, pixels, weights)
            k.barrier()

        # The slices' sums meet in shared memory, from where whole rows go to the target.
        rows = tile.rows_at_once * down
        partial = shared + ((own_slice * rows + own_row) * tile.columns + own_vector * LANES)
        for first in range(0, tile.own_rows, tile.rows_at_once):
            if first:
                k.barrier()
            for number, totals in enumerate(sums[first : first + tile.rows_at_once]):
                for vector_number, total in enumerate(totals):
                    offset = number * down * tile.columns + vector_number * across * LANES
                    partial.store(offset, total.value)
            k.barrier()
            for row in k.range(first_row, rows, tile.threads // (tile.columns // LANES)):
                pixel = top + first * down + row
                with k.when((pixel < k.size("pixels")) & (column <= last)):
                    found = shared + (row * tile.columns + vector * LANES)
                    parts = [found.load(n * rows * tile.columns, LANES) for n in range(tile.slices)]
                    place = (*position_of(k, form.has_window, pixel), group)
                    strip.store(target.at(*place), leave(_sum(parts), row_at(*place)))


def _multiply(tile: Tile, sums: list[list[Variable]], pixels: Pointer, weights: Pointer) -> None:
    """A thread's rows and vectors are spread out, so that its neighbours' lie next to them."""
    row_step = tile.rows // tile.own_rows * tile.pitch
    vector_step = tile.columns // tile.own_columns * LANES
    totals = [[total.value for total in row] for row in sums]
    for first in range(0, tile.depth, tile.slices * LANES):
        values = [pixels.load(row * row_step + first, LANES) for row in range(tile.own_rows)]
        for lane in range(LANES):
            start = (first + lane) * tile.columns
            factors = [weights.load(start + n * vector_step, LANES) for n in range(len(totals[0]))]
            for row, value in zip(totals, values, strict=True):
                term = value.shuffle([lane])
                row[:] = [_product(term, *pair) for pair in zip(factors, row, strict=True)]
    for variables, row in zip(sums, totals, strict=True):
        for variable, total in zip(variables, row, strict=True):
            variable.value = total


def _product(term: Expr, factor: Expr, total: Expr) -> Expr:
    return fma(term, factor, total) if total.type.kind == "float" else dot(term, factor, total, I8)


class _Feed:
    """Brings an operand's tile into shared memory. Each thread takes one vector of some rows."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        staged: Pointer,
        thread: Expr,
        shape: tuple[int, int],
        type: Type,
    ) -> None:
        self.k, self.staged = k, staged
        self._count, vectors = shape[0], shape[1] // LANES
        self.first_row, vector = divide(thread, vectors)
        self.column, self._step = vector * LANES, tile.threads // vectors
        self.rows = range(0, self._count, self._step)  # each from `first_row`
        # Halves stay in their words, since to take them apart would wait for the load.
        self.type, self._held = (
            type,
            I32.vector(LANES // 2) if type.bits == 16 else type.vector(LANES),
        )
        self._values = [k.variable(0, self._held) for _ in self.rows]

    def hold(self, number: int, value: Expr) -> None:
        self._values[number].value = value.bitcast(self._held)

    def held(self, number: int) -> Expr:
        return self._values[number].value.bitcast(self.type)

    def slots(self, pitch: int) -> Iterator[tuple[int, Pointer]]:
        """Where each vector that is held goes."""
        start = self.staged + (self.first_row * pitch + self.column)
        is_exact = self._count % self._step == 0
        with nullcontext() if is_exact else self.k.when(self.first_row < self._count):
            yield from enumerate(start + row * pitch for row in self.rows)


class _Weights(_Feed):
    """Beyond its edges the operand repeats. What that makes is dropped, or multiplied by zero.

    Zero times infinity is NaN, so a last row that may hold one is not repeated.
    """

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        form: Form,
        staged: Pointer,
        thread: Expr,
        group: Expr,
        left: Expr,
    ) -> None:
        super().__init__(
            k, tile, staged, thread, (tile.depth, tile.columns), F32 if form.fields else form.stored
        )
        self._weights, self._pitch = k.reads("weights", form.stored), tile.columns
        self._first = None if form.has_finite_weights or form.fields else k.variable(0)
        last = self._weights.extent(2) - LANES
        self._form, self._output = form, minimum(left + self.column, last)
        self._start = self._weights.at(group) + self._output

    def fetch(self, start: Expr | int) -> None:
        if self._first is not None:
            self._first.value = self.first_row + start
        for number, row in enumerate(self.rows):
            term = minimum(self.first_row + (start + row), self._weights.extent(1) - 1)
            self.hold(number, self._start.load(term * self._weights.stride(1), LANES))

    def stage(self) -> None:
        for number, slot in self.slots(self._pitch):
            value = self.held(number)
            value = value.quick_cast(F32) if self._form.may_flush else value.cast(slot.type)
            if self._first is not None:
                term = self._first.value + self.rows[number]
                value = select(term < self._weights.extent(1), value, 0)
            slot.store(0, value)


class _BlockWeights(_Weights):
    """Unpacked on their way to the tile. Scales and zero points are (block, output)."""

    def fetch(self, start: Expr | int) -> None:
        k, fields = self.k, self._form.fields
        assert fields
        each, scales = 32 // fields.bits, k.reads("scales")
        for number, row in enumerate(self.rows):
            term = minimum(self.first_row + (start + row), k.size("terms") - 1)
            words = self._start.load(term // each * self._weights.stride(1), LANES)
            whole = (words >> (term % each * fields.bits).cast(I32)) & (1 << fields.bits) - 1
            zero: Expr | int = 1 << fields.bits - 1
            if fields.zero:
                zeros = k.reads("zeros", fields.zero).at(term // fields.block)
                zero = zeros.load(self._output, LANES).cast(F32)
            scale = scales.at(term // fields.block).load(self._output, LANES)
            self.hold(number, (whole.cast(F32) - zero) * scale)


class _Pixels(_Feed):
    """Padding and the tile's overhang load any pixel, and become zero on their way to the tile."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        form: Form,
        before: ChainForm,
        staged: Pointer,
        thread: Expr,
        group: Expr,
        top: Expr,
    ) -> None:
        super().__init__(
            k,
            tile,
            staged,
            thread,
            (tile.rows, tile.depth),
            I32 if form.packing else before.passing,
        )
        self._form, self._group, self._pitch = form, group, tile.pitch
        self._single = form.packing and form.packing.is_single
        self._source = k.reads("source", before.passing)
        self._prologue = KernelChain(k, "before", before, 4)
        operands = () if form.packing else self._prologue.operands.values()
        self._operands = [k.variable(0, one.type.vector(LANES)) for one in operands]
        self._padding: Expr | int = 0
        if form.packing:
            zero = k.reads("zero", form.packing.zero).pointer[0].cast(I32)
            self._padding = ((zero - 128 * (form.packing.zero == U8)) & 255) * 0x0101_0101
        self._is_inside = [k.variable(0, BOOL) for _ in self.rows]
        self._is_channel = k.variable(1, BOOL.vector(LANES))
        self._corners = [
            corner_of(k, self._source, form.has_window, top + self.first_row + row)
            for row in self.rows
        ]

    def fetch(self, start: Expr | int) -> None:
        k, source, form = self.k, self._source, self._form
        term, terms = self.column + start, k.size("terms")
        channel = minimum(term, terms - LANES)
        if form.has_window:
            y_window, x_window = windows(k)
            row, column, channel = digits(channel, [x_window.size, k.size("padded_channels")])
            down, across = row * y_window.dilation, column * x_window.dilation
            tap = offset_of(source, 0, down, across)
        each = 4 if self._single else 1
        strip = Strip.masked_if(
            form.has_ragged_channels, k, channel * each, source.extent(4), each * LANES
        )
        if self._single:
            enter = self._prologue.on(strip, row_at(0, 0, 0, self._group))
        elif strip.mask is not None:
            self._is_channel.value = strip.mask
        for number, (offset, y, x) in enumerate(self._corners):
            is_inside = self._is_inside[number]
            is_inside.value = term < terms
            if form.has_window:
                for axis, cell in ((1, down + y), (2, across + x)):
                    is_inside.value &= (cell >= 0) & (cell < source.extent(axis))
                offset = select(is_inside.value, offset + tap, 0)
            cells = source.at(0, 0, 0, self._group) + offset
            loaded = strip.load_as(cells, Access(cells.type, form.spacing), source, 4)
            self.hold(number, _in_words(enter(loaded, row_at())) if self._single else loaded)
        operands = self._prologue.operands.items()
        for (tensor, access), value in zip(operands, self._operands, strict=False):
            cells = tensor.at(0, 0, 0, self._group)
            value.value = strip.load_as(cells, access, tensor, 4)

    def stage(self) -> None:
        operands = [operand.value for operand in self._operands]
        for number, slot in self.slots(self._pitch):
            value = self.held(number)
            value = value if self._single else evaluate(self._prologue.formula, [value, *operands])
            is_real = self._is_channel.value & self._is_inside[number].value
            slot.store(0, select(is_real, value, self._padding))


def _in_words(values: Expr) -> Expr:
    parts = (values.shuffle(range(n, 4 * LANES, 4)).cast(I32) & 255 for n in range(4))
    return _sum([part << 8 * n for n, part in enumerate(parts)])


def _sum(values: list[Expr]) -> Expr:
    half = len(values) // 2
    return _sum(values[:half]) + _sum(values[half:]) if half else values[0]
