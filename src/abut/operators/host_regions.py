"""RoiAlign in NumPy, since the number of regions, and of samples in each, depends on data."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.network import Node
from abut.ir.spec import Array
from abut.operators.joining import check_indices
from abut.operators.limits import check_shape


def roi_align(node: Node, x: Array, regions: Array, images: Array) -> Array:
    get = node.attributes.get
    mode, ratio = get("mode", "avg"), get("sampling_ratio", 0)
    bins = get("output_height", 1), get("output_width", 1)
    if mode not in ("avg", "max") or min(bins) < 1 or ratio < 0:
        raise ModelError(
            f"mode, output size and sampling_ratio are {mode!r}, {bins} and {ratio}; "
            "expected avg or max, a positive size and no negative ratio"
        )
    if x.ndim != 4 or 0 in x.shape[2:] or images.ndim != 1 or regions.shape != (len(images), 4):
        raise ShapeError(
            f"the inputs have shapes {x.shape}, {regions.shape} and {images.shape}; "
            "expected images, and four numbers and an index for each region"
        )
    check_indices(images, len(x))
    check_shape(shape := (len(regions), x.shape[1], *bins), x.itemsize)
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    is_shifted = get("coordinate_transformation_mode", default) == "half_pixel"
    corners = regions * get("spatial_scale", 1.0) - (0.5 if is_shifted else 0)
    sizes = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if is_shifted else 1)
    result, pixels = np.zeros(shape, x.dtype), np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for out, image, (left, top), (width, height) in zip(
        result, images, corners[:, :2], sizes, strict=True
    ):
        rows = _taps(top, height, bins[0], ratio, x.shape[2])
        columns = _taps(left, width, bins[1], ratio, x.shape[3])
        if rows[0].size and columns[0].size:
            check_shape(
                (max(rows[0].size, x.shape[2]), max(columns[0].size, x.shape[3]), shape[1]),
                x.itemsize,
            )
            pool = _mean if mode == "avg" else _maximum
            out[...] = pool(pixels[image], *rows, *columns).transpose(2, 0, 1)
    return result


def _taps(start: float, size: float, bins: int, ratio: int, extent: int) -> tuple[Array, Array]:
    """Along one axis, for each bin: the cells on both sides of its samples, and their weights."""
    count = ratio or max(math.ceil(size / bins), 0)
    check_shape((bins, count, 8), 8)
    steps = (np.arange(bins * count).reshape(bins, count) + 0.5) / max(bins * count, 1)
    positions = start + size * steps
    is_near = (positions >= -1) & (positions <= extent)
    positions = np.fmin(np.fmax(positions, 0), extent - 1)
    first = positions.astype(np.intp)
    share = positions - first
    cells = np.concatenate([first, np.minimum(first + 1, extent - 1)], 1)
    return cells, np.concatenate([(1 - share) * is_near, share * is_near], 1)


def _mean(image: Array, ys: Array, down: Array, xs: Array, across: Array) -> Array:
    """Two products with small matrices, one for each axis."""

    def matrix(cells: Array, weights: Array) -> Array:
        dense = np.zeros((len(cells), cells.max() - cells.min() + 1))
        np.add.at(dense, (np.arange(len(cells))[:, None], cells - cells.min()), weights)
        return np.asarray(dense / (cells.shape[1] // 2), image.dtype)

    patch = image[ys.min() : ys.max() + 1, xs.min() : xs.max() + 1]
    rows = matrix(ys, down) @ patch.reshape(len(patch), -1)
    return np.asarray(matrix(xs, across) @ rows.reshape(len(ys), *patch.shape[1:]))


def _maximum(image: Array, ys: Array, down: Array, xs: Array, across: Array) -> Array:
    """Of the weighted cells, not of the samples that they add up to: so ONNX defines it."""
    weights = np.multiply.outer(down, across).astype(image.dtype)
    return np.asarray((image[ys[..., None, None], xs] * weights[..., None]).max((1, 3)))
