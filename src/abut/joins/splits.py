"""The public functions that take an array apart."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.arrays import pool
from abut.arrays.host import as_numpy, as_tensor, is_plain_tensor, is_tensor
from abut.core.errors import ShapeError
from abut.core.spec import Array, DType, Shape
from abut.core.view import dense_strides
from abut.joins import compiled, functions
from abut.joins.quantized import Quantized
from abut.joins.request import Request, shared_order
from abut.joins.rules import normalize_axis


def split(
    array: Any, indices_or_sections: int | Sequence[int], axis: int = 0, *, copy: bool = False
) -> list[Any]:
    """Cuts an array or a tensor into so many equal parts, or at those indices, as `numpy.split`.

    The parts are views. With `copy` they are dense arrays of their own, filled in one pass.
    """
    if isinstance(array, Quantized):
        parts = split(array.values, indices_or_sections, axis, copy=copy)
        return [Quantized(part, array.quant) for part in parts]
    array = array if is_tensor(array) else as_numpy(array)
    axis = normalize_axis(axis, array.ndim)
    extent, leading = array.shape[axis], (slice(None),) * axis
    edges = [0, *_cuts(indices_or_sections, extent, axis), extent]
    views = [array[(*leading, slice(*pair))] for pair in itertools.pairwise(edges)]
    # Indices that go backwards give parts that overlap, which no join would put together.
    if copy and sum(view.shape[axis] for view in views) != extent:
        return [functions.concatenate([view]) for view in views]
    return _copies(Request("concatenate", axis, splits=True), array, views) if copy else views


def unstack(array: Any, *, axis: int = 0, copy: bool = False) -> tuple[Any, ...]:
    """The slices along an axis, without that axis, as `numpy.unstack`. `copy` is as in `split`."""
    if isinstance(array, Quantized):
        parts = unstack(array.values, axis=axis, copy=copy)
        return tuple(Quantized(part, array.quant) for part in parts)
    array = array if is_tensor(array) else as_numpy(array)
    axis = normalize_axis(axis, array.ndim)
    others = (other for other in range(array.ndim) if other != axis)
    views = array.unbind(axis) if is_tensor(array) else tuple(array.transpose(axis, *others))
    if copy and array.ndim > 1 and views:
        return tuple(_copies(Request("stack", axis, splits=True), array, views))
    return tuple(map(_copy, views)) if copy else tuple(views)


def _cuts(indices_or_sections: Any, extent: int, axis: int) -> Sequence[int]:
    if hasattr(indices_or_sections, "tolist"):
        indices_or_sections = indices_or_sections.tolist()
    if hasattr(indices_or_sections, "__len__"):
        return list(map(operator.index, indices_or_sections))
    sections = int(indices_or_sections)
    if sections <= 0 or sections != indices_or_sections or extent % sections:
        raise ShapeError(
            f"axis {axis} has extent {extent}, which does not split into "
            f"{indices_or_sections} equal parts"
        )
    return [extent // sections * index for index in range(1, sections)]


def _copy(view: Any) -> Any:
    return view.clone() if is_tensor(view) else view.copy("K")


def _empty(shape: Shape, dtype: DType, order: Sequence[int] | None, nbytes: int) -> Array:
    strides = None if order is None else dense_strides(shape, dtype.itemsize, order)
    return pool.allocate(shape, dtype, strides, nbytes)


def _copies(request: Request, array: Any, views: Sequence[Any]) -> list[Any]:
    """A split is a join that runs backwards."""
    tensors = is_tensor(array)
    is_plain = is_plain_tensor(array) if tensors else type(array) is np.ndarray
    if not is_plain or array.nbytes <= functions.TINY_EFFORT // 16:
        return list(map(_copy, views))

    whole = as_numpy(array)
    order = None
    if not whole.flags.c_contiguous:
        order = shared_order(np.array([whole.shape]), np.array([whole.strides]))
    if order is not None and request.kind == "stack":
        order = [axis - (axis > request.axis) for axis in order if axis != request.axis]
    parts = tuple([_empty(view.shape, whole.dtype, order, view.nbytes) for view in views])
    compiled.wake(request, parts)
    if compiled.join(request, parts, whole) is None:
        for part, view in zip(parts, views, strict=True):
            part[...] = as_numpy(view)
    return list(map(as_tensor, parts)) if tensors else list(parts)
