"""A concatenation that is appended to, at a cost that does not depend on its length."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from abut.interop.host import is_tensor
from abut.interop.libraries import as_array, library_of
from abut.ir.dtypes import loaded_torch
from abut.ir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from abut.ir.forks import Locked
from abut.ir.joining import normalize_axis
from abut.ir.spec import Shape
from abut.joins.reserve import Reserve, empty, resized, write

_FIRST_BYTES = 128 << 10


class Growing(Locked):
    """Arrays, tensors or device arrays, end to end along `axis`, in storage that doubles when full.

    The first part fixes the kind, the device, the type and the other extents. `capacity` is the
    length to make room for at once.
    """

    def __init__(self, axis: int = 0, *, capacity: int | None = None) -> None:
        super().__init__()
        self._axis, self._capacity = operator.index(axis), operator.index(capacity or 0)
        if self._capacity < 0:
            raise ArgumentError(f"capacity is {capacity}; expected 0 or more")
        self._storage: Any = None
        self._length = self._shown = self._end = 0  # parts can be written in place up to the end
        # Of the last part, which another like it need not prove again.
        self._shape: object = None
        self._dtype: object = None
        self._tensor_kind: object = None
        self._extent = 0

    def append(self, part: Any) -> Any:
        """Gives a view of all so far. Views that were given earlier keep their values."""
        with self._lock:
            if type(part) is np.ndarray:
                is_known = part.dtype is self._dtype and part.shape == self._shape
            else:
                is_known = is_tensor(part) and self._tensor_kind == _tensor_kind(part)
            part = part if is_known else self._checked(part)
            start = self._length
            stop = start + (self._extent if is_known else part.shape[self._axis])
            if stop > self._end:
                reserve = Reserve(self._storage, self._axis, start, self._shown)
                self._adopt(reserve.with_room(stop - start))
            if not is_known:
                write(self._writable[*self._before, start:stop], part)
            elif self._axis:
                self._writable[*self._before, start:stop] = part
            else:  # a bare slice is twice as fast
                self._writable[start:stop] = part
            self._length = stop
            return self._storage[*self._before, :stop] if self._axis else self._storage[:stop]

    @property
    def array(self) -> Any:
        """A view of all so far."""
        with self._lock:
            if self._storage is None:
                raise ShapeError("nothing has been appended, so there is no shape or type yet")
            return Reserve(self._storage, self._axis, self._length).view()

    def truncate(self, length: int) -> None:
        """Keeps the first `length` positions. The next append then moves them to new storage."""
        with self._lock:
            if not 0 <= (length := operator.index(length)) <= self._length:
                raise ArgumentError(f"length is {length}; expected 0 to {self._length}")
            self._shown = max(self._shown, self._length)
            self._length, self._end = length, length if length < self._shown else self._end

    def __len__(self) -> int:
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        parts = () if self._storage is None else (self.array,)
        return _grown, (self._axis, *parts)

    def __repr__(self) -> str:
        return f"<abut.Growing of length {self._length} along axis {self._axis}>"

    def _adopt(self, reserve: Reserve) -> None:
        storage, axis, _, shown = reserve
        end, before = reserve.capacity, (slice(None),) * axis
        # To autograd, an append must not count as a change to the views that it has saved.
        writable = storage.data if is_tensor(storage) else storage
        # Ctrl-C and other threads get their turn at calls, so none comes between these stores.
        self._storage, self._writable, self._end = storage, writable, end
        self._axis, self._before, self._shown = axis, before, shown

    def _checked(self, given: Any) -> Any:
        part = as_array(given, "the part")
        if is_tensor(part) and part.requires_grad and loaded_torch().is_grad_enabled():
            raise ArgumentError("the part needs a gradient; expected it detached, or no_grad()")
        if self._storage is None:
            axis = normalize_axis(self._axis, part.ndim)
            row = math.prod(resized(part.shape, axis, 1)) * part.itemsize
            capacity = max(self._capacity or _FIRST_BYTES // max(row, 1), part.shape[axis])
            self._adopt(Reserve(empty(part, resized(part.shape, axis, capacity)), axis, 0))
        storage = self._storage
        if _location(part) != _location(storage):
            raise DeviceError(f"the part is {_location(part)}; expected {_location(storage)}")
        if part.dtype != storage.dtype:
            raise DTypeError(f"the part has dtype {part.dtype}; expected {storage.dtype}")
        if part.ndim != storage.ndim or self._others(part.shape) != self._others(storage.shape):
            wanted = resized(storage.shape, self._axis, "any")  # type: ignore[arg-type]
            raise ShapeError(f"the part has shape {tuple(part.shape)}; expected {wanted}")
        shape, dtype = part.shape, part.dtype if type(part) is np.ndarray else None
        kind = _tensor_kind(part) if is_tensor(part) and not part.requires_grad else None
        extent = shape[self._axis]
        self._shape, self._extent, self._dtype, self._tensor_kind = shape, extent, dtype, kind
        return part

    def _others(self, shape: Shape) -> Shape:
        return resized(shape, self._axis, 0)


def _tensor_kind(tensor: Any) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _location(array: Any) -> str:
    if is_tensor(array):
        return f"a tensor on {array.device}"
    return str(library_of(array) or "a NumPy array")


def _grown(axis: int, *parts: Any) -> Growing:
    grown = Growing(axis)
    for part in parts:
        grown.append(part)
    return grown
