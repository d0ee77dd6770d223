"""Pools with a sliding window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol
from abut.ir.operations import NO_CHAIN, Chain, Pool, Window
from abut.ir.sizes import all_always, greatest
from abut.ir.spec import BYTES, FLOAT32, INT64
from abut.ir.view import View
from abut.operators.checks import expect_rank
from abut.operators.counting import index_type
from abut.operators.extremes import position_of
from abut.operators.folding import type_range
from abut.operators.indexing import gather
from abut.operators.joining import padded
from abut.operators.normalisation import norm_parts, reduced
from abut.operators.registry import rule
from abut.operators.scope import Scope, channels_last, positions, scalar
from abut.operators.volumes import record_volume_pool
from abut.operators.windows import Geometry, at_least_two, pixels_first


@rule("MaxPool", "AveragePool", "LpPool", folds=False, keywords=Geometry._fields)
def pool(
    scope: Scope,
    x: View,
    *,
    op: str,
    outputs: int = 1,
    count_include_pad: int = 0,
    p: float = 2,
    storage_order: int = 0,
    before: Chain = NO_CHAIN,
    after: Chain = NO_CHAIN,
    **options: Any,
) -> View | list[View]:
    geometry = Geometry(**options)
    expect_rank("the input", x, len(sizes := geometry.sizes()) + 2)
    windows, extents = geometry.slide(x.shape, sizes, may_overhang=True)
    if any(greatest(window.before, window.after) >= window.reach for window in windows):
        raise ShapeError(f"pads is {geometry.pads}; expected less than the window, {sizes}")
    if outputs > 1:
        x = scope.apply(before, x)
        top, found = _maxima_and_indices(scope, x, windows, extents, bool(storage_order))
        return [scope.apply(after, top), found]
    kind = "maximum" if op == "MaxPool" else "padded mean" if count_include_pad else "mean"
    if op == "LpPool":
        # A sum of powers is their padded mean, times the number of cells.
        each, root = norm_parts(p)
        total = Chain.of(Symbol.__mul__, scalar(math.prod(sizes), x.dtype)).then(root)
        before, after = before.then(each), total.then(after)
    if all_always(sizes, x.shape[2:]) and all(
        w.before == w.after == 0 and w.dilation == 1 for w in windows
    ):
        whole = "ReduceMax" if op == "MaxPool" else "ReduceMean"
        return reduced(scope, whole, x, range(2, len(x.shape)), True, before, after)
    if op == "LpPool":
        # Every window counts in full, even one that hangs over the end.
        kind, windows = "padded mean", [w._replace(after=w.reach - 1) for w in windows]
    passing = before.dtype(x.dtype)
    has_kernel = passing == FLOAT32 or (passing in BYTES and len(windows) < 3)
    if not has_kernel or len(windows) > 3:
        return scope.apply(
            after, _by_map_reduce(scope, scope.apply(before, x), kind, windows, extents)
        )
    shape = (*x.shape[:2], *extents)
    if len(windows) == 3:
        target = scope.new(shape, channels_last(5))
        source = pixels_first(scope.apply(before, x))
        record_volume_pool(scope, pixels_first(target), source, kind, windows)
        return scope.apply(after, target)
    target, epilogue, rest = scope.output(
        shape, channels_last(len(shape)), passing, NO_CHAIN, after
    )
    down, across = at_least_two(windows)
    scope.record(
        Pool(
            target=pixels_first(target),
            source=pixels_first(x),
            kind=kind,
            windows=(down, across),
            before=before.map(pixels_first),
            after=epilogue.map(pixels_first),
        )
    )
    return scope.apply(rest, target)


def _under_taps(
    scope: Scope, x: View, windows: Sequence[Window], extents: Sequence[int], fill: float
) -> View:
    """Each window's cells, along further axes that come first."""
    ends = [
        max((count - 1) * window.stride + window.reach - window.before - extent, 0)
        for window, count, extent in zip(windows, extents, x.shape[2:], strict=True)
    ]
    starts = [window.before for window in windows]
    wide = padded(scope, x, [0, 0, *starts], [0, 0, *ends], scalar(fill, x.dtype))
    axes = list(zip(windows, wide.strides[2:], strict=True))
    taps, places = [w.dilation * step for w, step in axes], [w.stride * step for w, step in axes]
    shape = (*(window.size for window in windows), *x.shape[:2], *extents)
    return wide.restride(shape, (*taps, *wide.strides[:2], *places))


def _by_map_reduce(
    scope: Scope, x: View, kind: str, windows: Sequence[Window], extents: Sequence[int]
) -> View:
    """A pool of any type, as a reduction."""
    taps, kept = range(len(windows)), range(len(windows), 2 * len(windows) + 2)
    if kind == "maximum":
        cells = _under_taps(scope, x, windows, extents, type_range(x.dtype)[0])
        return scope.reduce("maximum", cells, taps).transpose(kept)
    counted, own = (1, 1, *x.shape[2:]), windows
    if kind == "padded mean":
        sizes = (w.before + extent + w.after for w, extent in zip(own, x.shape[2:], strict=True))
        counted, own = (1, 1, *sizes), [window._replace(before=0) for window in windows]
    ones = _under_taps(scope, scalar(1, x.dtype).broadcast(counted), own, extents, 0)
    mean = Chain.of(Symbol.__truediv__, scope.reduce("add", ones, taps))
    cells = _under_taps(scope, x, windows, extents, 0)
    return scope.reduce("add", cells, taps, after=mean).transpose(kept)


def _maxima_and_indices(
    scope: Scope, x: View, windows: Sequence[Window], extents: Sequence[int], is_reversed: bool
) -> tuple[View, View]:
    """Indices count through the whole input: in C order, or with its spatial axes reversed."""
    taps, kept = range(len(windows)), range(len(windows), 2 * len(windows) + 2)
    plane = math.prod(spatial := x.shape[2:])
    cells = _under_taps(scope, x, windows, extents, type_range(x.dtype)[0])
    top = scope.reduce("maximum", cells, taps)
    counted = positions(plane, 0, 1, index_type(plane + 1)).regroup((1, 1, *spatial))
    # A dilated window may see nothing but padding, which then stands for the last cell.
    places = _under_taps(scope, counted, windows, extents, plane - 1)
    found = position_of(scope, cells, top, places, taps, wants_last=False).transpose(kept)
    if is_reversed:
        table = np.arange(plane).reshape(spatial[::-1]).T.ravel()
        found = gather(scope, View.over(table), found)
    planes = positions(math.prod(x.shape[:2]), 0, 1, INT64).regroup(
        (*x.shape[:2], *[1] * len(spatial))
    )
    indices = scope.map(
        lambda x, number, size: x + number * size, found, planes, scalar(plane, INT64)
    )
    return top.transpose(kept), indices
