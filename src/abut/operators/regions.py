"""Pools over regions of interest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol, clamp
from abut.ir.operations import RegionPool
from abut.ir.spec import Array
from abut.ir.view import View
from abut.operators.checks import check_indices, expect_choice
from abut.operators.joining import joined
from abut.operators.limits import check_shape
from abut.operators.registry import host, rule
from abut.operators.scope import Scope, channels_last, scalar
from abut.operators.windows import pixels_first

_MOST_SAMPLES = 1024  # along a side of a bin


@rule("RoiAlign", folds=False)
def align_regions(
    scope: Scope,
    x: View,
    regions: View,
    images: View,
    *,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> View:
    coordinates, bins = coordinate_transformation_mode, (output_height, output_width)
    expect_choice("mode", mode, ("avg", "max"))
    expect_choice(
        "coordinate_transformation_mode", coordinates, ("half_pixel", "output_half_pixel")
    )
    if min(bins) < 1 or not 0 <= sampling_ratio <= _MOST_SAMPLES:
        raise ModelError(
            f"the output size is {bins} and sampling_ratio {sampling_ratio}; expected a positive "
            f"size and a ratio from 0 to {_MOST_SAMPLES}"
        )
    if (
        len(x.shape) != 4
        or 0 in x.shape[2:]
        or len(images.shape) != 1
        or regions.shape != (*images.shape, 4)
    ):
        raise ShapeError(
            f"the inputs have shapes {x.shape}, {regions.shape} and {images.shape}; "
            "expected images, and four numbers and an index for each region"
        )
    is_shifted, scale = coordinates == "half_pixel", scalar(spatial_scale, x.dtype)

    def size(low: Symbol, high: Symbol, scale: Symbol) -> Symbol:
        return clamp(high * scale - low * scale, None if is_shifted else 1, None)

    low, high = regions.cut(1, range(2)), regions.cut(1, range(2, 4))
    corners = scope.map(lambda x, scale: x * scale - 0.5 * is_shifted, low, scale)
    target = scope.new((*images.shape, x.shape[1], *bins), channels_last(4), x.dtype)
    scope.record(
        RegionPool(
            target=pixels_first(target),
            source=x.transpose((2, 3, 1, 0)),
            lookup=scope.lookup([images], x.shape[:1], images.shape),
            regions=joined(scope, [corners, scope.map(size, low, high, scale)], 1),
            samples=sampling_ratio,
            is_maximum=mode == "max",
        )
    )
    return target


@host("MaxRoiPool")
def pool_regions(
    x: Array, regions: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    if x.ndim != 4 or regions.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ShapeError(
            f"the inputs have shapes {x.shape} and {regions.shape}, and pooled_shape is "
            f"{pooled_shape}; expected images, five numbers for each region, and two sizes"
        )
    check_shape(shape := (len(regions), x.shape[1], *pooled_shape), x.itemsize)
    check_indices(images := regions[:, 0].astype(np.int64), len(x))
    scaled = regions[:, 1:] * spatial_scale
    corners, result = np.trunc(scaled + np.copysign(0.5, scaled)), np.zeros(shape, x.dtype)

    def bins(first: float, last: float, count: int) -> list[slice]:
        ends = np.arange(count + 1, dtype=x.dtype) * (
            x.dtype.type(max(last - first + 1, 1)) / count
        )
        return [
            slice(max(math.floor(start) + int(first), 0), max(math.ceil(stop) + int(first), 0))
            for start, stop in itertools.pairwise(ends)
        ]

    for out, image, (left, top, right, bottom) in zip(
        result, images, corners.tolist(), strict=True
    ):
        rows, columns = bins(top, bottom, shape[2]), bins(left, right, shape[3])
        for (y, row), (place, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (cells := x[image, :, row, column]).size:
                out[:, y, place] = cells.max((1, 2))
    return result
