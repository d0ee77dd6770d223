"""Tensors whose values follow from open sizes. They are worked out for each shape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.sizes import NeedsNumber, is_open, trace_of
from abut.ir.spec import Array, Shape
from abut.ir.view import Buffer, View


@dataclass(eq=False, kw_only=True)
class Derived(Buffer):
    function: Callable[..., Array]  # gives at least `nbytes`, C-ordered
    arguments: tuple[Any, ...]
    entries: Array | None = None  # if each element is a number or a size: those, as objects


def tabulated(function: Callable[..., Array], shape: Shape, dtype: DType, *arguments: Any) -> View:
    """The array that a pure function gives: now or, if an argument is open, for each shape."""
    if not is_open(arguments):
        return View.of_constant(function(*arguments))
    shared, key = trace_of(arguments).shared, (function, shape, dtype, arguments)
    if key not in shared:
        dense = View.dense(shape, dtype)
        buffer = Derived(dense.nbytes, function=function, arguments=arguments)
        shared[key] = dense._replace(buffer=buffer)
    view: View = shared[key]
    return view


def of_entries(entries: Any, shape: Shape, dtype: DType) -> View:
    """A small tensor, from its elements in C order."""
    if not is_open(flat := tuple(entries)):
        return View.over(np.array(flat, dtype).reshape(shape))
    view = tabulated(_array_maker(dtype), shape, dtype, *flat)
    assert isinstance(view.buffer, Derived)
    view.buffer.entries = np.fromiter(flat, object, len(flat))
    return view


@functools.cache
def _array_maker(dtype: DType) -> Callable[..., Array]:
    return lambda *entries: np.array(entries, dtype)


def has_entries(view: View) -> bool:
    """Whether each element is known while planning, as a number or as a size."""
    buffer = view.buffer
    is_listed = isinstance(buffer, Derived) and buffer.entries is not None
    return view.is_fixed and (is_listed or buffer.constant is not None)


def entries(view: View) -> Array:
    """The elements, as objects."""
    if view.is_constant:
        return view.values().astype(object)
    if not has_entries(view):
        raise NeedsNumber
    assert isinstance(view.buffer, Derived) and view.buffer.entries is not None
    found: Array = view.buffer.entries[cells(view).ravel()].reshape(view.shape)
    return found


def cells(view: View) -> Array:
    """For each element, its position in the buffer."""
    strides = np.array(view.strides, np.int64).reshape(-1, *[1] * len(view.shape))
    offsets = (np.indices(view.shape, np.int64) * strides).sum(0) + view.offset
    return np.asarray(offsets // view.dtype.itemsize)
