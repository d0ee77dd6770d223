"""Copies of one array that are joins of a single, perhaps broadcast, view of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.interop.device import DeviceArray
from abut.interop.host import byte_strides, is_plain_tensor, is_tensor, is_traced
from abut.ir import originals
from abut.ir.dtypes import loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import UnsupportedError
from abut.ir.joining import normalize_axis
from abut.ir.spec import Shape
from abut.joins import planned
from abut.joins.dispatch import try_kernels
from abut.joins.inputs import without_subclass
from abut.joins.policy import policy
from abut.joins.request import Request

_MOST_AXES = 16  # of the input. Its view has twice as many
_ARRAYS = (np.ndarray, DeviceArray)
_COPY = Request("concatenate", casting="unsafe", order="C")


def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    """As NumPy's: the array itself if it is C-ordered and of that type, and otherwise a copy."""
    if _suits_kernels(a) and _is_large(array := without_subclass(a), 1):
        wanted = numpy_dtype(array.dtype if dtype is None else dtype)
        if _is_c_ordered(array) and wanted == numpy_dtype(array.dtype):
            return array
        if (result := _copy(array, _COPY._replace(dtype=wanted))) is not None:
            return result
    if not _is_for_torch(a):
        return originals.ascontiguousarray(a, dtype)
    tensor = a if dtype is None else a.to(torch_dtype(numpy_dtype(dtype)))
    return loaded_torch().atleast_1d(tensor).contiguous()


def tile(A: Any, reps: Any) -> Any:
    """As NumPy's and PyTorch's: the whole array, so many times along each axis."""
    counts = tuple(reps) if hasattr(reps, "__len__") and getattr(reps, "ndim", 1) > 0 else (reps,)
    if (
        _suits_kernels(A)
        and all(map(_is_count, counts))
        and _is_large(array := without_subclass(A), math.prod(counts := tuple(map(int, counts))))
    ):
        rank = max(len(counts), array.ndim)
        array, counts = array[(None,) * (rank - array.ndim)], (1,) * (rank - len(counts)) + counts
        shape = [n for pair in zip(counts, array.shape, strict=True) for n in pair]
        strides = [n for stride in byte_strides(array) for n in (0, stride)]
        if rank <= _MOST_AXES and (result := _copy(_view(array, shape, strides))) is not None:
            return _reshaped(result, tuple(map(operator.mul, counts, array.shape)))
    if _is_for_torch(A):
        return originals.of_torch().tile(A, counts)
    return originals.tile(_on_host(A, reps), counts)


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    """As NumPy's, and PyTorch's `repeat_interleave`: each element so many times in a row."""
    if (
        _suits_kernels(a)
        and _is_count(repeats)
        and _is_large(array := without_subclass(a), repeats)
    ):
        position = 1 + normalize_axis(-1 if axis is None else axis, array.ndim)
        repeats = int(repeats)  # or the sizes would wrap round in its type
        shape, strides = list(array.shape), list(byte_strides(array))
        whole = (*shape[: position - 1], shape[position - 1] * repeats, *shape[position:])
        shape.insert(position, repeats)
        strides.insert(position, 0)
        if (result := _copy(_view(array, shape, strides))) is not None:
            return _reshaped(result, (math.prod(whole),) if axis is None else whole)
    if _is_for_torch(a):
        if isinstance(repeats, (list, tuple, np.ndarray)):
            repeats = originals.of_torch().as_tensor(repeats, device=a.device)
        return originals.of_torch().repeat_interleave(a, repeats, axis)
    return originals.repeat(_on_host(a, repeats), repeats, axis=axis)


def _is_for_torch(array: Any) -> bool:
    return is_tensor(array) or is_traced(array)


def _on_host(array: Any, counts: Any) -> Any:
    if type(array) is DeviceArray:
        raise UnsupportedError(
            f"an array of shape {array.shape} on {array.device} cannot be repeated by {counts!r}; "
            "expected an axis, and whole numbers from 1 on"
        )
    return array


def _is_count(number: Any) -> bool:
    return isinstance(number, int | np.integer) and bool(number > 0)


def _suits_kernels(array: Any) -> bool:
    if is_tensor(array):
        return not is_traced(array) and is_plain_tensor(array)
    return isinstance(array, _ARRAYS)


def _is_large(array: Any, copies: int) -> bool:
    """On a GPU there is no library to leave a small one to."""
    if not 0 < array.ndim <= _MOST_AXES or (
        isinstance(array, np.ndarray) and type(array) is not np.ndarray
    ):
        return False
    nbytes = int(copies) * array.nbytes
    return nbytes < 1 << 62 and (type(array) is DeviceArray or nbytes > max(policy.tiny // 4, 0))


def _is_c_ordered(array: Any) -> bool:
    if is_tensor(array):
        return bool(array.is_contiguous())
    return bool(array.is_c_ordered if type(array) is DeviceArray else array.flags.c_contiguous)


def _view(array: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    if is_tensor(array):
        return array.as_strided(shape, [stride // array.itemsize for stride in strides])
    if type(array) is DeviceArray:
        return array.restrided(tuple(map(int, shape)), tuple(strides))
    return np.lib.stride_tricks.as_strided(array, shape, strides)


def _copy(view: Any, request: Request = _COPY) -> Any:
    """None leaves it to the library's own function."""
    planned.load_readers_if_due(request, (view,))
    return try_kernels(request, (view,), None)


def _reshaped(result: Any, shape: Shape) -> Any:
    """A tensor changes in place, so that it is no view."""
    return result.resize_(shape) if is_tensor(result) else result.reshape(shape)
