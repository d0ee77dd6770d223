"""Operators that put what windows have taken out of an image back into one."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol, select
from abut.ir.operations import Chain, Lookup, MapReduce, Window
from abut.ir.spec import INT32, Array
from abut.ir.view import View
from abut.operators.checks import expect_rank, expect_shape, integers
from abut.operators.indexing import indexed, scattered
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, scalar
from abut.operators.windows import Geometry, per_axis


@rule("Col2Im", known=(1, 2), folds=False, keywords=Geometry._fields)
def columns_to_image(scope: Scope, x: View, image: View, block: View, **options: Any) -> View:
    """Each pixel adds up the taps that fall on it, so no two threads write the same one."""
    extents = integers(image)
    sizes, count = per_axis("block_shape", integers(block), max(len(extents), 1), 1), len(extents)
    expect_rank("the input", x, 3)
    images, channels = x.shape[0], x.shape[1] // math.prod(sizes)
    target = scope.new((images, channels, *extents), None, x.dtype)
    if not extents:
        raise ShapeError("image_shape is empty; expected a size for each axis")
    windows, blocks = Geometry(**options).slide(target.shape, sizes)
    expect_shape("the input", x, (images, channels * math.prod(sizes), math.prod(blocks)))
    tables = list(map(_taps, windows, extents, blocks))
    loops = (*(len(is_real) for _, _, is_real in tables), *target.shape)

    def spread(table: Array, axis: int) -> View:
        units = [other for other in range(len(loops)) if other not in (axis, count + 2 + axis)]
        return View.of_constant(table).with_unit_axes(units).broadcast(loops)

    def counted(value: Symbol, *are_real: Symbol) -> Symbol:
        return select(functools.reduce(Symbol.__and__, are_real), value, 0)

    taps, places, masks = (
        [spread(table, axis) for axis, table in enumerate(kind)]
        for kind in zip(*tables, strict=True)
    )
    split = x.regroup((images, channels, *sizes, *blocks))
    walked = [*[None] * count, 0, 1, *[None] * count]
    scope.record(
        MapReduce(
            target=target.with_unit_axes(range(count)),
            source=indexed(split, range(2, 2 + 2 * count), walked, loops),
            lookup=Lookup((*taps, *places)),
            before=Chain.of(counted, *masks),
            reduction="maximum" if x.dtype.kind == "b" else "add",
        )
    )
    return target


def _taps(window: Window, extent: int, blocks: int) -> tuple[Array, Array, Array]:
    """A column for each pixel: the taps that may fall on it, their blocks, and whether they do."""
    check_shape((window.size, extent), 64)
    reach = np.arange(window.size)[:, None] * window.dilation
    places, rest = np.divmod(np.arange(extent) + window.before - reach, window.stride)
    is_real = (rest == 0) & (places >= 0) & (places < blocks)
    taps = (~is_real).argsort(0, stable=True)[: max(is_real.sum(0).max(), 1)]
    places, is_real = (np.take_along_axis(table, taps, 0) for table in (places, is_real))
    return taps.astype(INT32), (places * is_real).astype(INT32), is_real


@rule("MaxUnpool", known=(2,), keywords=Geometry._fields)
def unpool(scope: Scope, x: View, indices: View, size: View | None = None, **options: Any) -> View:
    """The indices count through the result, as they do in ONNX Runtime and PyTorch."""
    geometry = Geometry(**options)
    expect_rank("the input", x, len(sizes := geometry.sizes()) + 2)
    expect_shape("the indices", indices, x.shape)
    pairs = zip(geometry.declared(sizes), x.shape[2:], strict=True)
    shape = (*x.shape[:2], *((n - 1) * w.stride + w.size - w.before - w.after for w, n in pairs))
    if size is not None and len(shape := tuple(integers(size))) != len(x.shape):
        raise ShapeError(f"output_shape is {shape}; expected rank {len(x.shape)}")
    check_shape(shape, x.dtype.itemsize)

    def address(result: View) -> tuple[View, list[View]]:
        return indexed(result, [0], [None] * len(x.shape), x.shape), [indices]

    zeros = scalar(0, x.dtype).broadcast((math.prod(shape),))
    return scattered(scope, zeros, x, address).regroup(shape)
