"""Descriptions of arrays, without their data."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from abut.core.errors import ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)


@dataclass(frozen=True)
class Quant:
    """What stored integers mean: `real = (stored - zero_point) * scale`."""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and element type of an array, and its quantisation if it has one."""

    shape: Shape
    dtype: DType
    quant: Quant | None

    def __init__(self, shape: Iterable[int], dtype: DTypeLike, quant: Quant | None = None) -> None:
        extents = tuple(map(operator.index, shape))
        if min(extents, default=0) < 0:
            raise ShapeError(f"shape {extents} has a negative extent")
        object.__setattr__(self, "shape", extents)
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "quant", quant)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def ceil_divide(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_divide(count, unit) * unit
