"""The transforms of Winograd convolution on a GPU. The products between them are a convolution.

A thread takes one channel of one patch, or two of 16 bits. Images are (image, y, x, channel),
and `points` is (image, patch's row, patch's column, point, channel).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from abut.compute.strips import ChainForm, KernelChain, Strip, row_at
from abut.compute.winograd.toom_cook import Patch, Transform
from abut.lang import (
    I32,
    Builder,
    Expr,
    KernelView,
    Variable,
    fma,
    kernel,
    maximum,
    minimum,
    select,
)

_Cells = list[tuple[Expr, Expr]]


@kernel
def transform_inputs(k: Builder, patch: Patch, before: ChainForm) -> None:
    source, points = k.reads("source", before.passing), k.writes("points")
    prologue, (top, left) = KernelChain(k, "before", before, 3), k.sizes("padding", 2)
    for image, row, column, channel in k.tasks(4):
        strip = Strip(k, channel, 1)
        rows = _cells(source, 1, row * patch.down.outputs - top, patch.down.products)
        columns = _cells(source, 2, column * patch.across.outputs - left, patch.across.products)
        cells = _loaded(source, strip, prologue, image, rows, columns)
        values = itertools.chain.from_iterable(patch.apply(Transform.of_inputs, cells.__getitem__))
        for point, value in enumerate(values):
            strip.store(points.at(image, row, column, point), value)


def _loaded(
    source: KernelView,
    strip: Strip,
    prologue: KernelChain,
    image: Expr,
    rows: _Cells,
    columns: _Cells,
) -> list[Expr]:
    enter = prologue.on(strip)
    return [
        select(has_y & has_x, enter(strip.load(source.at(image, y, x)), KernelView.at), 0.0)
        for (y, has_y), (x, has_x) in itertools.product(rows, columns)
    ]


def _cells(source: KernelView, axis: int, first: Expr, count: int) -> _Cells:
    """Positions in a line, and whether each is real. Padding stands on the nearest cell."""
    wanted = [first + step for step in range(count)]
    nearest = [minimum(maximum(one, 0), source.extent(axis) - 1) for one in wanted]
    return [(near, near.equals(one)) for near, one in zip(nearest, wanted, strict=True)]


@kernel
def transform_outputs(
    k: Builder, patch: Patch, lanes: int, after: ChainForm, screened: ChainForm | None
) -> None:
    """With the prologue of a `screened` source, an alarm makes it convolve that directly instead.

    The host would have to wait for the device to choose another program.
    """
    points, target = k.reads("points"), k.writes("target", after.result.stored)
    epilogue = KernelChain(k, "after", after, 3)
    for image, row, column, channel in k.tasks(4):
        strip, top, left = (
            Strip(k, channel * lanes, lanes),
            row * patch.down.outputs,
            column * patch.across.outputs,
        )
        leave = epilogue.on(strip)
        is_spoilt = None if screened is None else k.reads("alarm", I32).pointer[0].differs(0)
        products = [strip.load(points.at(image, row, column, n)) for n in range(patch.points)]
        rows = patch.apply(Transform.of_outputs, products.__getitem__)
        results = [k.variable(value) for values in rows for value in values]
        if screened is not None and is_spoilt is not None:
            with k.when(is_spoilt):
                _convolve(k, patch, screened, (image, top, left, strip.start), results)
        for number, result in enumerate(results):
            y, x = top + number // patch.across.outputs, left + number % patch.across.outputs
            with k.when((y < target.extent(1)) & (x < target.extent(2))):
                strip.store(target.at(image, y, x), leave(result.value, row_at(image, y, x)))


def _convolve(
    k: Builder, patch: Patch, before: ChainForm, corner: Sequence[Expr], totals: list[Variable]
) -> None:
    """A thread's outputs of one patch. The weights are (y, x, channel, output)."""
    source, weights, prologue = (
        k.reads("source", before.passing),
        k.reads("weights"),
        KernelChain(k, "before", before, 3),
    )
    (image, y, x, output), (top, left) = corner, k.sizes("padding", 2)
    for total in totals:
        total.value = 0.0
    for down in k.range(patch.down.size):
        for across in k.range(patch.across.size):
            rows = _cells(source, 1, y - top + down, patch.down.outputs)
            columns = _cells(source, 2, x - left + across, patch.across.outputs)
            for channel in k.range(source.extent(3)):
                strip, weight = (
                    Strip(k, channel, 1),
                    weights.at(down, across, channel).load(output, totals[0].type.lanes),
                )
                values = _loaded(source, strip, prologue, image, rows, columns)
                for total, value in zip(totals, values, strict=True):
                    total.value = fma(value, weight, total.value)
