"""The shapes, strides and element types of a join's inputs, as tables with a row for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.interop import walk
from abut.interop.host import byte_strides
from abut.ir.dtypes import DType, numpy_dtype
from abut.ir.joining import shape_table
from abut.ir.spec import Array


class Headers(NamedTuple):
    shapes: Array
    strides: Array  # in bytes
    dtypes: list[DType]  # each one once
    dtype_indices: Array  # for each input, an index into `dtypes`

    @staticmethod
    def of(shapes: Array, strides: Array, dtypes: Sequence[Any]) -> Headers:
        numbers = {dtype: number for number, dtype in enumerate(dict.fromkeys(dtypes))}
        types = np.array([numbers[dtype] for dtype in dtypes])
        return Headers(shapes, strides, list(map(numpy_dtype, numbers)), types)

    @staticmethod
    def of_arrays(arrays: Sequence[Any]) -> Headers:
        shapes = shape_table([array.shape for array in arrays])
        strides = shape_table([byte_strides(array) for array in arrays])
        return Headers.of(shapes, strides, [array.dtype for array in arrays])

    @staticmethod
    def of_walk(found: bytes, parts: Sequence[Any], whole: Any) -> Headers:
        start = 1 if whole is None else 2 + walk.RECORD_WORDS + 2 * whole.ndim
        rank = parts[0].ndim
        records = np.frombuffer(found, np.int64)[start:].reshape(-1, walk.RECORD_WORDS + 2 * rank)
        # With each column contiguous, since NumPy is slow along rows of a few elements.
        columns = records.T.repeat(records[:, walk.COUNT], axis=1)
        firsts, types = [0], np.zeros(len(parts), np.int64)
        if np.count_nonzero(records[:, walk.TYPE] != records[0, walk.TYPE]):
            _, indices, types = np.unique(columns[walk.TYPE], True, True)
            firsts = indices.tolist()
        geometry = columns[walk.RECORD_WORDS :].T
        dtypes = [numpy_dtype(parts[index].dtype) for index in firsts]
        return Headers(geometry[:, :rank], geometry[:, rank:], dtypes, types)


def overlaps(found: bytes) -> bool:
    """Whether the walk saw a part that may share memory with the whole."""
    return any(found[:8])
