"""An array with spare room along one axis. `Growing` and a model's streams both rest on it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from abut.interop import result_pool
from abut.interop.device import DeviceArray
from abut.interop.host import as_tensor, is_plain_tensor, is_tensor
from abut.interop.libraries import library_of
from abut.ir.dtypes import numpy_dtype
from abut.ir.spec import Shape
from abut.ir.view import dense_strides
from abut.joins import functions, resident


class Reserve(NamedTuple):
    """It never changes, so whoever holds an earlier one can go back to it."""

    storage: Any  # a C-ordered array of any kind
    axis: int
    length: int
    shown: int = 0  # views of so many positions have been handed out, and must keep their values

    @property
    def capacity(self) -> int:
        return int(self.storage.shape[self.axis])

    @property
    def shape(self) -> Shape:
        return resized(self.storage.shape, self.axis, self.length)

    @property
    def dtype(self) -> Any:
        return self.storage.dtype

    def view(self) -> Any:
        return self.storage[(slice(None),) * self.axis + (slice(self.length),)]

    def all_shown(self) -> Reserve:
        return self._replace(shown=max(self.shown, self.length))

    def with_room(self, extra: int) -> Reserve:
        """One in which `extra` more positions can be written: this, or a copy of twice the size."""
        fits = self.length + extra <= self.capacity
        if fits and (self.shown <= self.length or not extra):
            return self
        capacity = self.capacity if fits else max(2 * self.capacity, self.length + extra)
        storage = empty(self.storage, resized(self.shape, self.axis, capacity))
        larger = Reserve(storage, self.axis, self.length)
        write(larger.view(), self.view())
        return larger


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def empty(like: Any, shape: Shape) -> Any:
    """A C-ordered array of the kind, type and device of another."""
    if is_tensor(like) and is_plain_tensor(like):
        return as_tensor(result_pool.empty(shape, numpy_dtype(like.dtype)))
    if is_tensor(like):
        return like.new_empty(shape)
    if (library := library_of(like)) is None:
        return result_pool.empty(shape, like.dtype)
    array = library.empty(shape, like.dtype, dense_strides(shape, like.dtype.itemsize))
    return library.adopt(array) if type(like) is DeviceArray else array


def copied(array: Any) -> Any:
    write(result := empty(array, array.shape), array)
    return result


def write(target: Any, source: Any) -> None:
    if type(target) is np.ndarray:
        target[...] = source
    elif is_tensor(target):
        target.copy_(source)
    elif 0 in source.shape:
        return
    elif type(target) is DeviceArray:
        resident.copy(target.library, source, target)
    else:
        functions.concatenate([source], out=target)
