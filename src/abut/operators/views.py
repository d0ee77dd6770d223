"""Operators that only re-address their input, and so cost nothing unless strides fall short."""

from __future__ import annotations

import itertools
import math

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.network import Node
from abut.ir.spec import FLOAT32, ceil_divide
from abut.ir.view import View
from abut.operators.limits import check_shape
from abut.operators.registry import (
    cut,
    distinct_axes,
    expect_rank,
    integers,
    rule,
    single,
)
from abut.operators.scope import Scope, broadcast_shapes

# As the end of a Slice, ONNX Runtime reads these as "all the way", backwards too.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@rule("Shape", any_type=True)
def shape(scope: Scope, node: Node, x: View) -> View:
    part = slice(node.attributes.get("start"), node.attributes.get("end"))
    return View.over(np.array(x.shape[part], np.int64))


@rule("Size", any_type=True)
def size(scope: Scope, node: Node, x: View) -> View:
    return View.over(np.array(x.size, np.int64))


@rule("Reshape", known=(1,), any_type=True)
def reshape(scope: Scope, node: Node, x: View, shape: View) -> View:
    asked = integers(shape)
    sizes = list(asked)
    if not node.attributes.get("allowzero"):
        sizes[: len(x.shape)] = [new or old for new, old in zip(sizes, x.shape, strict=False)]
    if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = x.size // others
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ShapeError(f"the input has shape {x.shape}, which does not reshape to {asked}")
    check_shape(sizes, x.dtype.itemsize)
    return scope.reshape(x, tuple(sizes))


@rule("Flatten", any_type=True)
def flatten(scope: Scope, node: Node, x: View) -> View:
    axis, rank = node.attributes.get("axis", 1), len(x.shape)
    axis = axis if axis == rank else normalize_axis(axis, rank)
    return scope.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@rule("Squeeze", known=(1,), any_type=True)
def squeeze(scope: Scope, node: Node, x: View, axes: View | None = None) -> View:
    units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = units if axes is None else distinct_axes(integers(axes), len(x.shape))
    if not set(dropped) <= set(units):
        raise ShapeError(f"the input has shape {x.shape}; expected 1 along the axes {dropped}")
    return x.transpose([axis for axis in range(len(x.shape)) if axis not in dropped])


@rule("Unsqueeze", known=(1,), any_type=True)
def unsqueeze(scope: Scope, node: Node, x: View, axes: View) -> View:
    check_shape((1,) * (len(x.shape) + axes.size), 1)
    return with_unit_axes(x, integers(axes))


def with_unit_axes(x: View, axes: list[int]) -> View:
    shape, strides = list(x.shape), list(x.strides)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return x.restride(shape, strides)


@rule("Transpose", any_type=True)
def transpose(scope: Scope, node: Node, x: View) -> View:
    axes = list(range(len(x.shape)))
    permutation = node.attributes.get("perm", axes[::-1])
    if sorted(permutation) != axes:
        raise ShapeError(f"perm is {permutation}; expected an order of the axes of {x.shape}")
    return x.transpose(permutation)


@rule("Slice", known=(1, 2, 3, 4), any_type=True)
def slice_(
    scope: Scope,
    node: Node,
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
        stop = None if step < 0 and end in OPEN_ENDS else end
        # Python would find nothing from a start that lies before the axis; ONNX clamps it.
        x = cut(x, axis, range(x.shape[axis])[max(start, -x.shape[axis]) : stop : step])
    return x


@rule("Split", known=(1,), any_type=True)
def split(scope: Scope, node: Node, x: View, sizes: View | None = None) -> list[View]:
    axis, count = normalize_axis(node.attributes.get("axis", 0), len(x.shape)), len(node.outputs)
    extent, each = x.shape[axis], ceil_divide(x.shape[axis], count)
    last = extent - each * (count - 1) if node.opset >= 18 else each
    parts = [each] * (count - 1) + [last] if sizes is None else integers(sizes)
    if len(parts) != count or min(parts) < 0 or sum(parts) != extent:
        raise ShapeError(
            f"the parts would have sizes {parts}; expected {count} that are not negative "
            f"and add up to {extent}"
        )
    bounds = itertools.pairwise(itertools.accumulate(parts, initial=0))
    return [cut(x, axis, range(*bound)) for bound in bounds]


@rule("Expand", known=(1,), any_type=True)
def expand(scope: Scope, node: Node, x: View, shape: View) -> View:
    sizes = broadcast_shapes([x.shape, tuple(integers(shape))])
    check_shape(sizes, x.dtype.itemsize)
    return x.broadcast(sizes)


@rule("ConstantOfShape", known=(0,), any_type=True)
def constant_of_shape(scope: Scope, node: Node, shape: View) -> View:
    value = View.over(node.attributes.get("value", np.zeros(1, FLOAT32)))
    return expand(scope, node, single("value", value), shape)


@rule("Tile", known=(1,), any_type=True)
def tile(scope: Scope, node: Node, x: View, repeats: View) -> View:
    counts = integers(repeats)
    if len(counts) != len(x.shape) or min(counts, default=0) < 0:
        raise ShapeError(f"repeats is {counts}; expected a count for each axis of {x.shape}")
    return repeated(scope, x, counts, interleaved=False)


def repeated(scope: Scope, x: View, counts: list[int], *, interleaved: bool) -> View:
    """Along each axis, the whole repeated or, if `interleaved`, each element."""
    shape: list[int] = []
    strides: list[int] = []
    for count, extent, stride in zip(counts, x.shape, x.strides, strict=True):
        shape += (extent, count) if interleaved else (count, extent)
        strides += (stride, 0) if interleaved else (0, stride)
    target = scope.new(tuple(map(int.__mul__, counts, x.shape)), x.order(), x.dtype)
    return scope.spread(x.restride(shape, strides), target)


@rule("DepthToSpace", "SpaceToDepth", any_type=True)
def rearrange_blocks(scope: Scope, node: Node, x: View) -> View:
    expect_rank("the input", x, 4)
    (images, channels, height, width), block = x.shape, node.attributes["blocksize"]
    is_depth_first = node.attributes.get("mode", "DCR") == "DCR"
    if block < 1:
        raise ModelError(f"blocksize is {block}; expected a positive number")
    if node.op == "DepthToSpace":
        depth = channels // block**2
        inner = (block, block, depth) if is_depth_first else (depth, block, block)
        parts, shape = (
            (images, *inner, height, width),
            (images, depth, height * block, width * block),
        )
        axes = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    else:
        rows, columns = height // block, width // block
        parts = (images, channels, rows, block, columns, block)
        shape = (images, channels * block**2, rows, columns)
        axes = (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4)
    if math.prod(parts) != x.size:
        raise ShapeError(f"the input has shape {x.shape}, which blocks of {block} do not divide")
    return scope.spread(x.regroup(parts).transpose(axes), scope.new(shape, x.order(), x.dtype))
