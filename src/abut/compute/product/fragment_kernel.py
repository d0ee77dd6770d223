"""Convolutions and matrix products on a GPU's matrix units.

A warp multiplies panels of weights, as left fragments, by pixels, as right ones. Both come straight
from memory into registers, so no warp waits for another. That works because the order of a sum's
terms is free: a thread takes 16 neighbouring bytes of a pixel in each round, and the weights are
packed to match. They also give each thread four neighbouring outputs.

Float32 takes three products of TF32: high by high, high by low, and low by high.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abut.compute.digits import digits, divide
from abut.compute.map.functions import evaluate
from abut.compute.move.gpu_kernel import WARP
from abut.compute.product.gpu_pixels import LANES, corner_of, offset_of, position_of
from abut.compute.strips import Access, ChainForm, KernelChain, Strip, row_at, windows
from abut.lang import (
    BOOL,
    F32,
    I32,
    INDEX,
    U32,
    Builder,
    Expr,
    Fragment,
    KernelView,
    Pointer,
    Type,
    kernel,
    minimum,
    select,
)

PANEL, PIXELS = 32, 8  # outputs in two left fragments, and pixels in a right one
SHARERS = 4  # threads that read one pixel, a vector each
ROUND_BYTES = SHARERS * LANES * 4  # of a pixel
_ROUND_WORDS = PANEL * SHARERS * LANES  # of a panel
_TF32 = -(1 << 13)  # the bits of a float32 that it keeps


class FragmentTile(NamedTuple):
    fragments: int  # of pixels, that a warp has
    panels: int
    down: int  # warps with other pixels
    across: int  # with other panels
    slices: int  # with other parts of the same sums
    stages: int  # rounds whose operands are on their way

    @property
    def rows(self) -> int:
        return self.down * self.fragments * PIXELS

    @property
    def columns(self) -> int:
        return self.across * self.panels * PANEL

    @property
    def warps(self) -> int:
        return self.down * self.across * self.slices

    @property
    def shared_floats(self) -> int:
        return (self.slices > 1) * self.warps * self.fragments * PIXELS * self.panels * PANEL


class Form(NamedTuple):
    operand: Type
    has_window: bool  # if not, the source has all its pixels in one row
    has_one_row: bool  # so have the target and the epilogue's operands
    spacing: str  # of the source's channels, as in `Access`
    few_channels: int  # their number, if they do not fill one vector
    has_ragged_channels: bool
    has_ragged_outputs: bool

    @property
    def lanes(self) -> int:
        """The terms in a thread's vector."""
        return LANES * 4 // self.operand.itemsize


_Sums = list[list[list[Fragment]]]  # by panel, fragment of pixels, and half of the panel


@kernel
def convolve_fragments(
    k: Builder, tile: FragmentTile, form: Form, before: ChainForm, after: ChainForm
) -> None:
    """Views are (image, y, x, group, channel); weights are (group, panel, word).

    A sum has `vectors`, with `tap_vectors` for each tap. Each slice takes `rounds` rounds.
    """
    k.writes("target", after.result.stored)
    epilogue = KernelChain(k, "after", after, 4)
    shared = k.shared(F32, tile.shared_floats) if tile.slices > 1 else None
    rounds, weights = k.size("rounds"), k.reads("weights", I32)

    for (group, row_tile, column_tile), thread in k.groups(3, tile.warps * WARP):
        warp, lane = divide(thread, WARP)
        down, across, own_slice = digits(warp, [tile.across, tile.slices])
        quad, member = divide(lane, SHARERS)
        top = row_tile * tile.rows + down * (tile.fragments * PIXELS)
        first_panel, first = (column_tile * tile.across + across) * tile.panels, own_slice * rounds
        panels = [
            weights.at(group, minimum(first_panel + n, weights.extent(1) - 1)) + lane * LANES
            for n in range(tile.panels)
        ]
        pixels = _Pixels(k, form, before, group, top + quad, tile.fragments)
        stages = [_Stage(k, pixels, panels) for _ in range(tile.stages)]
        for number, stage in enumerate(stages):
            stage.fetch_weights(first + number)
        k.await_inputs()
        for number, stage in enumerate(stages):
            stage.fetch_pixels((first + number) * SHARERS + member)

        def outlet(panel: Expr | int) -> _Outlet:
            return _Outlet(k, form, epilogue, group, (first_panel + panel) * PANEL + quad * LANES)

        # Asked for now, a bias has arrived by the time that it is needed.
        part, own_panel = divide(own_slice, tile.panels)
        own_outlet = outlet(own_panel) if shared is not None else None
        sums = [
            [[Fragment.of_sums(k) for _ in range(2)] for _ in range(tile.fragments)] for _ in panels
        ]
        for start in k.range(0, rounds, tile.stages):
            for number, stage in enumerate(stages):
                if number:
                    k.leave(start + number >= rounds)
                multiply = _multiply_thrice if form.operand == F32 else _multiply
                multiply(k, form, sums, stage.weights(), stage.operands())
                with k.when((following := start + (number + tile.stages)) < rounds):
                    stage.fetch_weights(first + following)
                    stage.fetch_pixels((first + following) * SHARERS + member)

        results = [[x for pair in panel for x in _by_pixel(*pair)] for panel in sums]
        if shared is None or own_outlet is None:
            for one, values in zip(list(map(outlet, range(tile.panels))), results, strict=True):
                numbered = enumerate(values)
                one.store([(top + 2 * member + (n // 2 * PIXELS + n % 2), x) for n, x in numbered])
            continue
        # The slices' sums meet in shared memory, and each slice finishes some of them.
        count, pitch = 2 * tile.fragments, WARP * LANES
        each = tile.panels * count * pitch
        for number, value in enumerate(value for values in results for value in values):
            (shared + (warp * each + lane * LANES)).store(number * pitch, value)
        k.barrier()
        found = shared + ((warp - own_slice) * each + own_panel * (count * pitch) + lane * LANES)
        for index in k.range(part, count, tile.slices // tile.panels):
            parts = [(found + index * pitch).load(n * each, LANES) for n in range(tile.slices)]
            pixel = top + 2 * member + (index >> 1) * PIXELS + (index & 1)
            own_outlet.store([(pixel, sum(parts[1:], parts[0]))])


def _by_pixel(low: Fragment, high: Fragment) -> list[Expr]:
    """A thread's four outputs, for each of its two pixels."""
    return [low.value.shuffle(range(n, 2 * LANES, 2), high.value) for n in range(2)]


def _halves(words: Expr) -> list[Expr]:
    return [words.shuffle([0, 1]), words.shuffle([2, 3])]


def _multiply(
    k: Builder, form: Form, sums: _Sums, weights: list[list[Expr]], pixels: list[Expr]
) -> None:
    for step in range(2):
        for panel, vectors in zip(sums, weights, strict=True):
            for pair, words in zip(panel, pixels, strict=True):
                for half, total in enumerate(pair):
                    total.add_product(vectors[2 * half + step], _halves(words)[step], form.operand)


def _multiply_thrice(
    k: Builder, form: Form, sums: _Sums, weights: list[list[Expr]], pixels: list[Expr]
) -> None:
    """The units round towards zero, so each round starts anew, and its sum is added outside them.

    Only the high product sees a pixel that is not finite, since a low part of 0 would make NaN.
    """
    rights = []
    for words in pixels:
        finite = select(words.bitcast(F32).apply("abs") < math.inf, words, 0)
        high = finite & _TF32
        rights.append([*map(_halves, (high, _less(finite, high), words))])
    for panel, vectors in zip(sums, weights, strict=True):
        for half in range(2):
            highs = [(words + (1 << 12)) & _TF32 for words in vectors[2 * half : 2 * half + 2]]
            lows = [_less(vectors[2 * half + step], highs[step]) for step in range(2)]
            fresh = [Fragment.of_sums(k) for _ in rights]
            for kind, lefts in enumerate((lows, highs, highs)):
                for step, left in enumerate(lefts):
                    for total, parts in zip(fresh, rights, strict=True):
                        total.add_product(left, parts[kind][step], F32)
            for pair, total in zip(panel, fresh, strict=True):
                pair[half].value += total.value


def _less(words: Expr, others: Expr) -> Expr:
    return (words.bitcast(F32) - others.bitcast(F32)).bitcast(I32)


class _Outlet:
    """Stores a thread's four outputs of any pixels."""

    def __init__(
        self, k: Builder, form: Form, epilogue: KernelChain, group: Expr, first: Expr
    ) -> None:
        self._k, self._form, self._group = k, form, group
        outputs = k.writes("target").extent(4)
        self._is_real, start = first < outputs, minimum(first, (outputs - 1) & -LANES)
        self._strip = Strip.masked_if(form.has_ragged_outputs, k, start, outputs, LANES)
        self._leave = epilogue.on(self._strip, row_at(0, 0, 0, group))

    def store(self, sums: Sequence[tuple[Expr, Expr]]) -> None:
        """Takes pairs of a pixel and its sums. Those past the last pixel write that one again."""
        k = self._k
        with k.when(self._is_real):
            rows = [self._row(minimum(pixel, k.size("pixels") - 1)) for pixel, _ in sums]
            # All loads go first, so that their waits overlap.
            values = [self._leave(value, row) for (_, value), row in zip(sums, rows, strict=True)]
            for row, value in zip(rows, values, strict=True):
                self._strip.store(row(k.writes("target")), value)

    def _row(self, pixel: Expr) -> Callable[[KernelView], Pointer]:
        position = position_of(self._k, not self._form.has_one_row, pixel)
        return lambda tensor: tensor.at(0, 0, 0, self._group) + offset_of(tensor, *position)


class _Pixels:
    """Where a thread's pixels lie. A tile that overhangs the last pixel finds it again."""

    def __init__(
        self, k: Builder, form: Form, before: ChainForm, group: Expr, first: Expr, count: int
    ) -> None:
        self.form, self.group, self.source = form, group, k.reads("source", before.passing)
        self.prologue = KernelChain(k, "before", before, 4)
        self.corners = [
            corner_of(k, self.source, form.has_window, first + n * PIXELS) for n in range(count)
        ]


class _Stage:
    """The registers of one round's operands."""

    def __init__(self, k: Builder, pixels: _Pixels, panels: Sequence[Pointer]) -> None:
        self._k, self._pixels, self._panels = k, pixels, panels
        lanes, words = pixels.form.lanes, pixels.form.lanes * pixels.source.pointer.type.bits // 32
        self._weights = [[k.variable(0, I32.vector(LANES)) for _ in range(4)] for _ in panels]
        self._words = [k.variable(0, I32.vector(words)) for _ in pixels.corners]
        self._is_inside = [k.variable(0, BOOL) for _ in pixels.corners]
        self._is_channel = k.variable(1, BOOL.vector(lanes))
        self._factors = [
            k.variable(0, x.type.vector(lanes)) for x in pixels.prologue.operands.values()
        ]

    def fetch_weights(self, number: Expr) -> None:
        """Past the last round it takes that one again, to meet pixels of zero."""
        last = self._k.reads("weights", I32).extent(2) - _ROUND_WORDS
        start = minimum(number * _ROUND_WORDS, last)
        for panel, vectors in zip(self._panels, self._weights, strict=True):
            for place, vector in enumerate(vectors):
                vector.value = (panel + start).load(place * WARP * LANES, LANES)

    def fetch_pixels(self, vector: Expr) -> None:
        k, pixels = self._k, self._pixels
        form, source, is_term = pixels.form, pixels.source, vector < k.size("vectors")
        vector, tap = minimum(vector, k.size("vectors") - 1), [k.constant(0, INDEX)] * 2
        if form.has_window:
            y_window, x_window = windows(k)
            number, vector = _divide_small(vector, k.size("tap_vectors"), k.number("per_tap"))
            row, column = _divide_small(number, x_window.size, k.number("per_row"))
            tap = [row * y_window.dilation, column * x_window.dilation]
        start, lanes = vector * form.lanes, form.lanes
        strip = Strip.masked_if(form.has_ragged_channels, k, start, source.extent(4), lanes)
        if form.few_channels:  # a mask that the compiler knows spares the other lanes' loads
            start = k.constant(0, INDEX)
            mask = k.constant([n < form.few_channels for n in range(lanes)], BOOL.vector(lanes))
            strip = Strip(k, start, lanes, mask)
        if strip.mask is not None:
            self._is_channel.value = strip.mask
        step = start if form.spacing == "dense" else start * source.stride(4)
        shift = offset_of(source, 0, *tap, pixels.group).cast(U32) + step.cast(U32)
        lead = Strip(k, k.constant(0, INDEX), lanes, strip.mask)
        for (offset, y, x), words, is_inside in zip(
            pixels.corners, self._words, self._is_inside, strict=True
        ):
            is_inside.value, words.value = is_term, 0
            if form.has_window:
                for axis, cell in ((1, tap[0] + y), (2, tap[1] + x)):
                    is_inside.value &= cell.cast(U32) < source.extent(axis).cast(U32)
            with k.when(is_inside.value):
                cells = source.pointer + (offset.cast(U32) + shift).cast(INDEX)
                loaded = lead.load_as(cells, Access(cells.type, form.spacing), source, 4)
                words.value = loaded.bitcast(I32)
        operands = pixels.prologue.operands.items()
        for (tensor, access), factor in zip(operands, self._factors, strict=True):
            factor.value = strip.load_as(tensor.at(0, 0, 0, pixels.group), access, tensor, 4)

    def weights(self) -> list[list[Expr]]:
        return [[vector.value for vector in vectors] for vectors in self._weights]

    def operands(self) -> list[Expr]:
        """Each pixel's words, after the prologue, which must leave padding as zeros."""
        formula, factors = self._pixels.prologue.formula, [x.value for x in self._factors]
        keeps_zeros = all(term.function == "quick_cast" for term in formula.terms)
        found = []
        for words, is_inside in zip(self._words, self._is_inside, strict=True):
            value = evaluate(
                formula, [words.value.bitcast(self._pixels.source.pointer.type), *factors]
            )
            if not keeps_zeros and self._pixels.form.has_ragged_channels:
                value = select(self._is_channel.value, value, 0)
            found.append(
                value.bitcast(I32)
                if keeps_zeros
                else select(is_inside.value, value.bitcast(I32), 0)
            )
        return found


def _divide_small(count: Expr, unit: Expr, inverse: Expr) -> tuple[Expr, Expr]:
    """Exact below a million, and far quicker than a division of integers."""
    quotient = ((count.cast(F32) + 0.5) * inverse).cast(INDEX)
    return quotient, count - quotient * unit
