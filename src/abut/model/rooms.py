"""Helps a run with the inputs that a stream keeps as a `Reserve`, which has spare room."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from abut.backends.interface import Backend
from abut.interop.device import DeviceArray
from abut.joins.reserve import Reserve, copied, resized
from abut.operators.limits import check_memory

_Key = TypeVar("_Key")


def plain(array: Any) -> Any:
    """A `Reserve` as an ordinary array. On a GPU that must be dense, so it may be a copy."""
    if type(array) is not Reserve:
        return array
    view = array.view()
    return copied(view) if type(view) is DeviceArray and not view.is_c_ordered else view


def is_at(storage: Any, backend: Backend) -> bool:
    if type(storage) is DeviceArray:
        return storage.library.backend is backend
    return backend.target.is_cpu


def with_room(arrays: Mapping[_Key, Any], extra: int) -> dict[_Key, Reserve]:
    """Grows each `Reserve` that lacks room for `extra` positions, and gives only those.

    An empty one gets twice the room, since more tokens are sure to follow a prompt.
    """
    full = {
        key: x for key, x in arrays.items() if type(x) is Reserve and x.length + extra > x.capacity
    }
    shapes = ((resized(x.shape, x.axis, 2 * (x.length + extra)), x.dtype) for x in full.values())
    check_memory(sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes), "the stream")
    return {key: x.with_room(extra if x.length else 2 * extra) for key, x in full.items()}


def writable(reserve: Reserve) -> Reserve:
    """Copies a `Reserve` that is full, or whose spare room someone else may still read."""
    check_memory(2 * math.prod(reserve.shape) * reserve.dtype.itemsize, "the stream")
    return reserve.with_room(1)
