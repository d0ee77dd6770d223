"""Resize and Upsample, nearest and linear."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.network import Node
from abut.ir.operations import Resample
from abut.ir.spec import FLOAT32, Array, Shape
from abut.ir.view import View
from abut.operators.limits import check_shape
from abut.operators.registry import distinct_axes, integers, rule
from abut.operators.scope import Scope
from abut.operators.views import repeated
from abut.operators.windows import pixels_first

_FEW_CHANNELS = 4
# From target cells, the scale, and the source's and target's extents, to source positions.
_COORDINATES: dict[str, Callable[[Array, np.float32, int, int], Array]] = {
    "asymmetric": lambda x, scale, old, new: x / scale,
    "half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, scale, old, new: (x + 0.5) / scale - 0.5 if new > 1 else x,
    "tf_half_pixel_for_nn": lambda x, scale, old, new: (x + 0.5) / scale,
    "align_corners": lambda x, scale, old, new: x * (old - 1) / max(new - 1, 1),
    "half_pixel_symmetric": lambda x, scale, old, new: (
        old / 2 * (1 - new / (scale * old)) + (x + 0.5) / scale - 0.5
    ),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _is_modern(node: Node) -> bool:
    return node.op == "Resize" and node.opset >= 11


def _modes(node: Node) -> tuple[str, str, str]:
    """How values are found, where cells lie, and how the nearest one is chosen."""
    is_modern, get = _is_modern(node), node.attributes.get
    return (
        get("mode", "nearest"),
        get("coordinate_transformation_mode", "half_pixel" if is_modern else "asymmetric"),
        get("nearest_mode", "round_prefer_floor" if is_modern else ""),
    )


def _is_plain(node: Node) -> bool:
    mode, coordinates, rounding = _modes(node)
    is_known = coordinates in _COORDINATES and rounding in (*_ROUNDINGS, "")
    return (
        mode in ("nearest", "linear", "bilinear")
        and is_known
        and not node.attributes.get("antialias")
    )


@rule(
    "Resize",
    "Upsample",
    known=(1, 2, 3),
    accepts=_is_plain,
    limits="nearest or linear, without antialiasing or tf_crop_and_resize",
)
def resize(scope: Scope, node: Node, x: View, *inputs: View | None) -> View:
    if _is_modern(node):
        inputs = inputs[1:]  # the region of interest, which only tf_crop_and_resize reads
    scales, sizes = [*inputs, None, None][:2]
    factors, shape = _extents(node, x, scales, sizes)
    check_shape(shape, 4)
    if 0 in shape:
        return scope.new(shape)
    if shape == x.shape:
        return x  # whatever the scales, as in ONNX Runtime and in PyTorch, which exports such nodes
    if 0 in x.shape:
        raise ShapeError(f"the input has shape {x.shape}, and so nothing to resize to {shape}")
    positions = [_positions(node, *axis) for axis in zip(factors, x.shape, shape, strict=True)]
    counts = [new // old for new, old in zip(shape, x.shape, strict=True)]
    plain = [
        np.array_equal(found, np.arange(old).repeat(count))
        for found, old, count in zip(positions, x.shape, counts, strict=True)
    ]
    if all(plain):
        return repeated(scope, x, counts, interleaved=True)
    changed = [axis for axis, count in enumerate(counts) if count != 1 or not plain[axis]]
    if len(shape) == 4 and changed[0] >= 2:
        return _resize_image(scope, x, shape, (positions[2], positions[3]))
    for axis in changed:
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        source = scope.reshape(x, (math.prod(outer), 1, x.shape[axis], math.prod(inner)))
        x = scope.new((*outer, shape[axis], *inner))
        target = x.regroup((math.prod(outer), 1, shape[axis], math.prod(inner)))
        scope.record(
            Resample(target=target, source=source, positions=(np.zeros(1), positions[axis]))
        )
    return x


def _resize_image(scope: Scope, x: View, shape: Shape, positions: tuple[Array, Array]) -> View:
    """A few channels that lie in planes stay so, as images of one channel each."""
    planes = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:], 1))
    if planes is not None and x.shape[1] <= _FEW_CHANNELS and x.is_contiguous_along(3):
        result = scope.new(shape)
        source, target = planes, result.regroup((planes.shape[0], *shape[2:], 1))
    else:
        result = scope.new_image(shape)
        source, target = pixels_first(x), pixels_first(result)
    scope.record(Resample(target=target, source=source, positions=positions))
    return result


def _extents(
    node: Node, x: View, scales: View | None, sizes: View | None
) -> tuple[Array, tuple[int, ...]]:
    """The scale of each axis and the result's shape. Scales are float32, as in ONNX Runtime."""
    axes = distinct_axes(node.attributes.get("axes", range(len(x.shape))), len(x.shape))
    given = [view for view in (scales, sizes) if view is not None and view.size]
    if len(given) != 1 or given[0].size != len(axes):
        raise ModelError(f"expected either scales or sizes, one for each of {len(axes)} axes")
    factors, shape = np.ones(len(x.shape), FLOAT32), list(x.shape)
    old = np.array([x.shape[axis] for axis in axes], FLOAT32)
    if given[0] is scales:
        factors[axes] = scales.values().ravel()
        if not np.all((factors > 0) & (factors < 2**31)):
            raise ModelError(f"scales is {factors.tolist()}; expected positive numbers")
        new = np.floor(old * factors[axes]).tolist()
    else:
        new = integers(given[0])
        factors[axes] = np.array(new, FLOAT32) / np.maximum(old, 1)
        policy = node.attributes.get("keep_aspect_ratio_policy", "stretch")
        if policy != "stretch":
            factors[axes] = (min if policy == "not_larger" else max)(factors[axes])
            new = np.floor(old * factors[axes] + 0.5).tolist()
    for axis, extent in zip(axes, new, strict=True):
        shape[axis] = int(extent)
    return factors, tuple(shape)


def _positions(node: Node, scale: np.float32, old: int, new: int) -> Array:
    mode, coordinates, rounding = _modes(node)
    cells = np.arange(new, dtype=FLOAT32 if max(old, new) < 2**23 else np.float64)
    if scale == 1 and old == new:
        return cells
    positions = _COORDINATES[coordinates](cells, scale, old, new)
    if mode == "nearest":
        positions = _ROUNDINGS[rounding or ("ceil" if scale < 1 else "floor")](positions)
    return np.clip(positions, 0, old - 1)
