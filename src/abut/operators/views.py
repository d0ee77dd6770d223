"""Operators that only re-address their input, and so cost nothing unless strides fall short."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from abut.ir.derived import of_entries
from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.spec import FLOAT32, INT64, Array, Shape, ceil_divide
from abut.ir.view import Interval, View
from abut.operators.checks import (
    broadcast_shapes,
    distinct_axes,
    expect_choice,
    expect_rank,
    integers,
    single,
)
from abut.operators.limits import check_shape
from abut.operators.registry import rule
from abut.operators.scope import Scope, scalar

# As the end of a Slice, ONNX Runtime reads these as "all the way", backwards too.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@rule("Shape", moves=True)
def shape(scope: Scope, x: View, *, start: int = 0, end: int | None = None) -> View:
    return of_entries(extents := x.shape[start:end], (len(extents),), INT64)


@rule("Size", moves=True)
def size(scope: Scope, x: View) -> View:
    return scalar(x.size, INT64)


@rule("Reshape", known=(1,), moves=True)
def reshape(scope: Scope, x: View, shape: View, *, allowzero: int = 0) -> View:
    return scope.reshape(x, reshaped(x, shape, allowzero))


def reshaped(x: View, shape: View, allowzero: int) -> Shape:
    asked = integers(shape)
    sizes = list(asked)
    if not allowzero:
        sizes[: len(x.shape)] = [new or old for new, old in zip(sizes, x.shape, strict=False)]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // others
    elif sizes.count(-1) == 1 and others == 0 == x.size and not allowzero:
        # The empty axes say nothing, so ONNX Runtime goes by the rest.
        sizes[sizes.index(-1)] = math.prod(filter(None, x.shape)) // -math.prod(filter(None, sizes))
    if any(size < 0 for size in sizes) or math.prod(sizes) != x.size:
        raise ShapeError(f"the input has shape {x.shape}, which does not reshape to {asked}")
    check_shape(sizes, x.dtype.itemsize)
    return tuple(sizes)


@rule("Flatten", moves=True)
def flatten(scope: Scope, x: View, *, axis: int = 1) -> View:
    axis = axis if axis == len(x.shape) else normalize_axis(axis, len(x.shape))
    return scope.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", known=(1,), moves=True)
def squeeze(scope: Scope, x: View, axes: View | None = None) -> View:
    if axes is None:
        dropped = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    else:
        dropped = distinct_axes(integers(axes), len(x.shape))
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"the input has shape {x.shape}; expected 1 along the axes {dropped}")
    return x.transpose([axis for axis in range(len(x.shape)) if axis not in dropped])


@rule("Unsqueeze", known=(1,), moves=True)
def unsqueeze(scope: Scope, x: View, axes: View) -> View:
    check_shape((1,) * (rank := len(x.shape) + axes.size), 1)
    return x.with_unit_axes(distinct_axes(integers(axes), rank))


@rule("Transpose", moves=True)
def transpose(scope: Scope, x: View, *, perm: Sequence[int] | None = None) -> View:
    axes = list(range(len(x.shape)))
    if perm is not None and sorted(perm) != axes:
        raise ShapeError(f"perm is {perm}; expected an order of the axes of {x.shape}")
    return x.transpose(axes[::-1] if perm is None else perm)


@rule("MoveAxis", moves=True)
def move_axis(scope: Scope, x: View, *, source: int, target: int) -> View:
    axes = list(range(rank := len(x.shape)))
    axes.insert(normalize_axis(target, rank), axes.pop(normalize_axis(source, rank)))
    return x.transpose(axes)


@rule("Slice", known=(1, 2, 3, 4), moves=True)
def slice_(
    scope: Scope,
    x: View,
    starts: View,
    ends: View,
    axes: View | None = None,
    steps: View | None = None,
) -> View:
    count = starts.size
    chosen = distinct_axes(range(count) if axes is None else integers(axes), len(x.shape))
    lists = (
        chosen,
        integers(starts),
        integers(ends),
        [1] * count if steps is None else integers(steps),
    )
    if any(len(one) != count for one in lists) or 0 in lists[3]:
        raise ModelError(
            f"axes, starts, ends and steps are {lists}; expected equal lengths, no step of 0"
        )
    for axis, start, end, step in zip(*lists, strict=True):
        extent, low = x.shape[axis], -(step < 0)
        stop = -1 if step < 0 and end in OPEN_ENDS else _clamped(end, extent, low, extent + low)
        x = x.cut(axis, Interval.of(_clamped(start, extent, 0, extent + low), stop, step))
    return x


def _clamped(index: int, extent: int, low: int, high: int) -> int:
    index = index + extent if index < 0 else index
    return high if index > high else low if index < low else index


@rule("Split", known=(1,), moves=True)
def split(
    scope: Scope,
    x: View,
    sizes: View | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,  # with it, the last part may be shorter
    outputs: int,
) -> list[View]:
    extent = x.shape[axis := normalize_axis(axis, len(x.shape))]
    each = ceil_divide(extent, outputs)
    last = each if num_outputs is None else extent - each * (outputs - 1)
    parts = [each] * (outputs - 1) + [last] if sizes is None else integers(sizes)
    if len(parts) != outputs or any(part < 0 for part in parts) or sum(parts) != extent:
        raise ShapeError(
            f"the parts would have sizes {parts}; expected {outputs} that are not negative "
            f"and add up to {extent}"
        )
    bounds = itertools.pairwise(itertools.accumulate(parts, initial=0))
    return [x.cut(axis, Interval.of(*bound)) for bound in bounds]


@rule("Expand", known=(1,), moves=True)
def expand(scope: Scope, x: View, shape: View) -> View:
    sizes = broadcast_shapes([x.shape, tuple(integers(shape))])
    check_shape(sizes, x.dtype.itemsize)
    return x.broadcast(sizes)


@rule("ConstantOfShape", known=(0,), moves=True)
def constant_of_shape(scope: Scope, shape: View, *, value: Array | None = None) -> View:
    fill = View.over(np.zeros(1, FLOAT32) if value is None else value)
    return expand(scope, single("value", fill), shape)


@rule("Tile", known=(1,), moves=True)
def tile(scope: Scope, x: View, repeats: View) -> View:
    counts = integers(repeats)
    if len(counts) != len(x.shape) or any(count < 0 for count in counts):
        raise ShapeError(f"repeats is {counts}; expected a count for each axis of {x.shape}")
    return repeated(scope, x, counts, interleaved=False)


def repeated(scope: Scope, x: View, counts: list[int], *, interleaved: bool) -> View:
    """Along each axis, the whole repeated or, if `interleaved`, each element."""
    shape: list[int] = []
    strides: list[int] = []
    for count, extent, stride in zip(counts, x.shape, x.strides, strict=True):
        shape += (extent, count) if interleaved else (count, extent)
        strides += (stride, 0) if interleaved else (0, stride)
    target = scope.new(tuple(map(operator.mul, counts, x.shape)), x.order(), x.dtype)
    return scope.copy_into(x.restride(shape, strides), target)


@rule("DepthToSpace", "SpaceToDepth", moves=True)
def rearrange_blocks(scope: Scope, x: View, *, op: str, blocksize: int, mode: str = "DCR") -> View:
    expect_rank("the input", x, 4)
    expect_choice("mode", mode, ("DCR", "CRD"))
    (images, channels, height, width), block = x.shape, blocksize
    if block < 1:
        raise ModelError(f"blocksize is {block}; expected a positive number")
    if op == "DepthToSpace":
        depth = channels // block**2
        inner = (block, block, depth) if mode == "DCR" else (depth, block, block)
        parts, shape = (
            (images, *inner, height, width),
            (images, depth, height * block, width * block),
        )
        axes = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    else:
        rows, columns = height // block, width // block
        parts = (images, channels, rows, block, columns, block)
        shape = (images, channels * block**2, rows, columns)
        axes = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    if math.prod(parts) != x.size:
        raise ShapeError(f"the input has shape {x.shape}, which blocks of {block} do not divide")
    return scope.copy_into(x.regroup(parts).transpose(axes), scope.new(shape, x.order(), x.dtype))
