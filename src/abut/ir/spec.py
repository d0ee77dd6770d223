"""Descriptions of arrays, without their data."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from abut.ir.dtypes import DType, numpy_dtype
from abut.ir.errors import ArgumentError, ShapeError, UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]

BOOLEAN: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BYTES = (INT8, UINT8)
TRANSLATION: DType = np.dtype("V256")  # a table with a byte for each byte, as one element

# Requantization works in float32, which must hold every scale and `stored - zero_point` exactly.
_SCALES = (2.0**-126, 2.0**127)
_LARGEST_ZERO_POINT = 1 << 23


@dataclass(frozen=True)
class Quant:
    """What stored integers mean: `real = (stored - zero_point) * scale`."""

    scale: float
    zero_point: int = 0

    def __post_init__(self) -> None:
        if np.size(self.scale) != 1 or np.size(self.zero_point) != 1:
            raise UnsupportedError("quantization is per axis; expected one scale and zero point")
        scale, zero_point = np.asarray(self.scale).item(), np.asarray(self.zero_point).item()
        if not _SCALES[0] <= scale <= _SCALES[1]:
            raise ArgumentError(f"scale is {scale}; expected a positive, finite float32")
        if not abs(zero_point) <= _LARGEST_ZERO_POINT or zero_point % 1:
            raise ArgumentError(f"zero point is {zero_point}; expected an integer within ±2**23")
        object.__setattr__(self, "scale", float(scale))
        object.__setattr__(self, "zero_point", int(zero_point))


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and element type of an array, and its quantization if it has one."""

    shape: Shape
    dtype: DType
    quant: Quant | None

    def __init__(self, shape: Iterable[int], dtype: Any, quant: Quant | None = None) -> None:
        extents = tuple(map(operator.index, shape))
        if min(extents, default=0) < 0:
            raise ShapeError(f"shape {extents} has a negative extent")
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "dtype", numpy_dtype(dtype))
        object.__setattr__(self, "quant", quant)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def ceil_divide(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_divide(count, unit) * unit


def size_class(nbytes: int) -> int:
    """The next size that a pool keeps: with four to each doubling, at most 1.25 times as large."""
    step = 1 << (nbytes >> 3).bit_length()
    return (nbytes + step - 1) & -step
