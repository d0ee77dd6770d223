"""The public functions that take an array apart."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from copy import copy as shallow_copy
from typing import Any

import numpy as np

from abut.interop import result_pool
from abut.interop.host import (
    is_only_dlpack,
    is_plain_tensor,
    is_tensor,
    is_traced,
)
from abut.interop.libraries import as_array, is_on_device
from abut.interop.storage import as_result, borrowed
from abut.ir import originals
from abut.ir.errors import DTypeError, Error, ShapeError, as_torchs
from abut.ir.joining import normalize_axis
from abut.ir.spec import Array
from abut.ir.view import dense_strides
from abut.joins import devices, planned
from abut.joins.inputs import chosen_axis, without_subclass
from abut.joins.orders import shared_order
from abut.joins.policy import policy
from abut.joins.quantized import Quantized
from abut.joins.request import Request


def split(
    array: Any,
    indices_or_sections: int | Sequence[int],
    axis: int = 0,
    *,
    copy: bool = False,
    dim: None = None,
) -> list[Any]:
    """Cuts an array or a tensor into so many equal parts, or at those indices, as `numpy.split`.

    The parts are views. With `copy` they are dense arrays of their own, filled in one pass.
    """
    if dim is not None:
        raise DTypeError(
            "split takes axis=, not dim=: its number is a count of parts, as in NumPy, where "
            "that of torch.split is their size"
        )
    if _is_fx_proxy(array):
        parts = originals.of_torch().tensor_split(array, indices_or_sections, axis)
        count = (
            indices_or_sections
            if isinstance(indices_or_sections, int)
            else len(indices_or_sections) + 1
        )
        return [parts[n].clone() if copy else parts[n] for n in range(count)]

    def views(whole: Any, axis: int) -> Sequence[Any]:
        extent, leading = _shape(whole)[axis], (slice(None),) * axis
        try:
            cuts = _cuts(indices_or_sections, extent, axis)
        except Error as error:
            raise as_torchs(error) if is_tensor(whole) else error from None
        if is_tensor(whole):
            return _tensor_parts(whole, cuts, axis)
        pieces = itertools.starmap(slice, itertools.pairwise([0, *cuts, extent]))
        if isinstance(whole, np.ndarray) or is_on_device(whole):
            return [whole[(*leading, part)] for part in pieces]
        swapped = np.swapaxes(whole, 0, axis)  # all that NumPy's own split asks of an array
        return [np.swapaxes(swapped[part], 0, axis) for part in pieces]

    return _parts(array, axis, views, "concatenate", copy)


def unstack(
    array: Any, *, axis: int = 0, copy: bool = False, dim: int | None = None
) -> tuple[Any, ...]:
    """The slices along an axis, without that axis, as `numpy.unstack`. `copy` is as in `split`."""
    axis = chosen_axis(axis, dim)
    if _is_fx_proxy(array):
        return (array.clone() if copy else array).unbind(axis)  # type: ignore[no-any-return]

    def views(whole: Any, axis: int) -> Sequence[Any]:
        if is_tensor(whole):
            return tuple(whole.unbind(axis))
        return tuple(whole.transpose((axis, *range(axis), *range(axis + 1, whole.ndim))))

    return tuple(_parts(array, axis, views, "stack", copy))


def _tensor_parts(whole: Any, cuts: Sequence[int], axis: int) -> Sequence[Any]:
    if whole.requires_grad:
        # Of separate slices, each would get a gradient as large as the whole.
        extent = whole.shape[axis]
        sizes = [len(range(extent)[a:b]) for a, b in itertools.pairwise([0, *cuts, extent])]
        if sum(sizes) == extent:
            return tuple(whole.split_with_sizes(sizes, axis))
    return tuple(whole.tensor_split(cuts, axis))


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


def _parts(
    array: Any, axis: int, views: Callable[[Any, int], Sequence[Any]], inverse: str, copy: bool
) -> list[Any]:
    if isinstance(array, Quantized):
        parts = _parts(array.values, axis, views, inverse, copy)
        return [Quantized(part, array.quant) for part in parts]
    is_torch = is_tensor(array)
    if not is_torch and not _keeps_its_kind(array, inverse):
        array = as_array(array, "the array")
    axis = normalize_axis(axis, len(_shape(array)))
    if not copy or is_traced(array):
        return [view.clone() if copy else view for view in views(array, axis)]
    if is_on_device(array):
        return devices.split(Request(inverse, axis, splits=True), array, views(array, axis))
    if is_torch and (array.ndim == 1 or not is_plain_tensor(array)):
        return [view.clone() for view in views(array, axis)]
    if not is_torch and not isinstance(array, np.ndarray):
        return [view.copy() if hasattr(view, "copy") else view for view in views(array, axis)]
    whole = borrowed(array) if is_torch else without_subclass(array)
    parts = _copies(Request(inverse, axis, splits=True), whole, views(whole, axis))
    return list(map(as_result, parts)) if is_torch else parts


def _is_fx_proxy(array: Any) -> bool:
    """FX's, which has no shape."""
    return not is_tensor(array) and is_traced(array)


def _shape(array: Any) -> Any:
    return array.shape if hasattr(array, "shape") else np.shape(array)


def _keeps_its_kind(array: Any, inverse: str) -> bool:
    """Whether NumPy would cut it with its own methods, as it does pandas's and xarray's."""
    if hasattr(array, "__array_function__"):
        return True
    hook = "__array__" if inverse == "concatenate" else "swapaxes"
    return hasattr(array, hook) and not is_only_dlpack(array)


def _copies(request: Request, whole: Array, views: Sequence[Array]) -> list[Array]:
    """A split is a join that runs backwards."""
    if not _repays_a_launch(whole, views):
        # Both keep the order in memory. The slices of a vector are scalars, or any objects.
        is_plain = type(whole) is np.ndarray and whole.ndim > 1
        return list(map(np.ndarray.__copy__ if is_plain else shallow_copy, views))
    order = None
    if not whole.flags.c_contiguous:
        order = shared_order(np.array([whole.shape]), np.array([whole.strides]))
    if order is not None and request.stacks:
        order = [axis - (axis > request.axis) for axis in order if axis != request.axis]

    def allocate(view: Array) -> Array:
        strides = None if order is None else dense_strides(view.shape, view.itemsize, order)
        return result_pool.allocate(view.shape, view.dtype, strides, view.nbytes)

    parts = tuple(map(allocate, views))
    planned.load_readers_if_due(request, parts)
    if planned.try_join(request, parts, whole) is None:
        for part, view in zip(parts, views, strict=True):
            part[...] = view
    return list(parts)


def _repays_a_launch(whole: Array, views: Sequence[Array]) -> bool:
    if not whole.size or type(whole) is not np.ndarray or type(views[0]) is not np.ndarray:
        return False
    # NumPy copies a contiguous part as fast as a kernel does, and allocates it sooner.
    least = policy.tiny // 3 * (len(views) if views[0].flags.forc else 1)
    # Indices that go backwards give parts that overlap, which no join would put together.
    return whole.nbytes > least and sum(view.size for view in views) == whole.size
