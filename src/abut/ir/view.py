"""Buffers, and the strided views through which every kernel reads and writes them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.sizes import NeedsNumber, all_always, always, is_open, mean
from abut.ir.spec import Array, Shape, ceil_divide

ALIGNMENT = 64  # a cache line, and the widest vector
HUGE_PAGE = 2 << 20


@dataclass(eq=False)
class Buffer:
    """A run of bytes. It gets an address when a program runs, unless it holds a constant."""

    nbytes: int
    constant: Array | None = None
    is_lasting: bool = False  # a constant of the model, not of one plan

    @property
    def address(self) -> int:
        """Of a constant, in host memory."""
        assert self.constant is not None
        return self.constant.ctypes.data


class Table(Buffer):
    """A small constant that tells a GPU kernel what to do. It may travel with the launch."""


class Interval(NamedTuple):
    """Evenly spaced positions. Unlike a `range`, it may have open sizes."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def of(start: int, stop: int, step: int = 1) -> Interval:
        return Interval(start, max(ceil_divide(stop - start, step), 0), step)


class View(NamedTuple):
    """Part of a buffer. The offset and the strides count bytes, as NumPy's do."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        """All of a new buffer. `order` lists the axes from slowest to fastest; C by default."""
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return View(buffer, 0, shape, dense_strides(shape, dtype.itemsize, order), dtype)

    @staticmethod
    def of_constant(values: Array) -> View:
        """A C-ordered, aligned copy of `values`, in a buffer of its own."""
        view = View.dense(values.shape, values.dtype)
        view.allocate_constant()[...] = values
        return view

    def allocate_constant(self) -> Array:
        """Makes the buffer of a dense view a constant, and gives its elements to be filled in."""
        self.buffer.constant = aligned_bytes(self.buffer.nbytes)
        return np.ndarray(self.shape, self.dtype, self.buffer.constant, 0, self.strides)

    @staticmethod
    def over(values: Array, *, is_lasting: bool = False) -> View:
        """A constant view of `values`, which are copied only if they are not C-ordered."""
        flat = np.require(values, requirements=["C", "A"]).reshape(-1).view(np.uint8)
        strides = dense_strides(values.shape, values.itemsize)
        return View(Buffer(flat.size, flat, is_lasting), 0, values.shape, strides, values.dtype)

    def values(self) -> Array:
        """The elements of a view of a constant."""
        if not self.is_constant:
            raise NeedsNumber
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, self.buffer.constant, self.offset, self.strides)

    @property
    def is_constant(self) -> bool:
        return self.buffer.constant is not None and self.is_fixed

    @property
    def is_fixed(self) -> bool:
        """Whether it has no open size."""
        return not is_open((self.offset, *self.shape, *self.strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """`nbytes`, with each element of a broadcast counted once."""
        extents = (n for n, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(extents) * self.dtype.itemsize

    def order(self) -> list[int]:
        """The axes from slowest to fastest. Broadcast ones come first."""
        pairs = zip(self.shape, self.strides, strict=True)
        keys = [(-abs(mean(stride)) or -math.inf, mean(extent) == 1) for extent, stride in pairs]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def is_inside_buffer(self) -> bool:
        low, high = self.reach()
        return low >= 0 and high <= self.buffer.nbytes

    def reach(self) -> tuple[int, int]:
        """The offset of the lowest byte, and of the one after the highest. Zeros if it is empty."""
        low = high = self.offset
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent == 0:
                return 0, 0
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high + self.dtype.itemsize

    def is_contiguous_along(self, axis: int) -> bool:
        return always(self.strides[axis], self.dtype.itemsize) or always(self.shape[axis], 1)

    def restride(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.buffer, self.offset, tuple(shape), tuple(strides), self.dtype)

    def window(self, origin: Sequence[int], shape: Shape, steps: Shape | None = None) -> View:
        """The box of `shape` that starts at `origin` and takes every `steps`-th element."""
        offset = self.offset + sum(map(operator.mul, origin, self.strides))
        strides = self.strides if steps is None else tuple(map(operator.mul, steps, self.strides))
        return View(self.buffer, offset, shape, strides, self.dtype)

    def cut(self, axis: int, span: range | Interval) -> View:
        """The positions in `span` along one axis."""
        shape, strides = list(self.shape), list(self.strides)
        length = len(span) if isinstance(span, range) else span.length
        offset = self.offset + (span.start * strides[axis] if length else 0)
        shape[axis] = length
        strides[axis] *= span.step if length and not always(length, 1) else 1
        return View(self.buffer, offset, tuple(shape), tuple(strides), self.dtype)

    def flip(self, axis: int) -> View:
        return self.cut(axis, Interval(self.shape[axis] - 1, self.shape[axis], -1))

    def at(self, axis: int, position: int) -> View:
        """One position along an axis. The result lacks that axis."""
        kept = [other for other in range(len(self.shape)) if other != axis]
        return self.cut(axis, Interval(position, 1)).transpose(kept)

    def with_unit_axes(self, axes: Iterable[int]) -> View:
        """Inserts axes of extent 1. `axes` are positions in the result, and not negative."""
        shape, strides = list(self.shape), list(self.strides)
        for axis in sorted(axes):
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return self.restride(shape, strides)

    def as_words(self, axis: int) -> View:
        """The elements as unsigned integers. A new `axis` counts the words of each element."""
        size = min(self.dtype.itemsize, 8)
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, self.dtype.itemsize // size)
        strides.insert(axis, size)
        return self.restride(shape, strides)._replace(dtype=np.dtype(f"u{size}"))

    def transpose(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def broadcast(self, shape: Shape) -> View:
        if all_always(shape, self.shape):
            return self
        axes = zip(self.shape, self.strides, shape[len(shape) - len(self.shape) :], strict=True)
        kept = [0 if always(old, 1) or old != new else stride for old, stride, new in axes]
        return self.restride(shape, [0] * (len(shape) - len(kept)) + kept)

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, or None where strides cannot express that."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self.restride(shape, strides)

    def regroup(self, shape: Sequence[int]) -> View:
        """A reshape that is sure to be a view, such as one that only splits axes."""
        result = self.reshape(tuple(shape))
        assert result is not None
        return result


Relocation = Callable[[View], View]


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int] | None = None) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Strides that read a view's elements, in C order, as `new_shape`; None if there are none."""
    result = [0] * len(new_shape)
    if 0 in shape:
        return tuple(result)
    runs = merge_axes(shape, [strides])
    remaining = stride = 1
    for axis in reversed(range(len(new_shape))):
        extent = new_shape[axis]
        if always(extent, 1):
            continue
        if always(remaining, 1) and runs:
            remaining, (stride,) = runs.pop()
        if not always(remaining % extent, 0):
            return None
        result[axis] = stride
        remaining //= extent
        stride *= extent
    return tuple(result)


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Drops the axes of extent 1, and merges neighbours that are evenly spaced in all views.

    Gives the extent of each axis that is left, and its stride in each view.
    """
    merged: list[tuple[int, Shape]] = []
    for extent, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if always(extent, 1):
            continue
        if merged and all_always(merged[-1][1], [step * extent for step in steps]):
            extent *= merged.pop()[0]
        merged.append((extent, steps))
    return merged


def aligned_bytes(count: int) -> Array:
    """Uninitialised host memory that starts on a cache line or, if it is large, on a huge page."""
    # NumPy asks the system for huge pages for any block of two or more.
    unit = HUGE_PAGE if count >= HUGE_PAGE else ALIGNMENT
    block = np.empty((ceil_divide(count, unit) + 1) * unit, np.uint8)
    start = -block.ctypes.data % unit
    return block[start : start + count]
