"""Arrays in a GPU's memory, and their way there and back."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from abut.backends.gpu.memory import KEPT_STAGING_BYTES, DeviceBlock, Span, in_batches
from abut.interop import result_pool
from abut.ir.dtypes import DType
from abut.ir.errors import DTypeError, ShapeError
from abut.ir.spec import Array, Shape
from abut.ir.view import Buffer, View, dense_strides, reshaped_strides

if TYPE_CHECKING:
    from abut.backends.gpu.backend import GpuBackend

Location: TypeAlias = tuple[str, Span, int]

_NOWHERE = Buffer(0)
_PIECE_BYTES = KEPT_STAGING_BYTES // 2  # to make larger staging takes longer than the copy


class DeviceArray:
    """A strided array on a GPU, as `abut.to_device` and the joins give it.

    Slicing, `transpose` and `reshape` give views. Only `numpy` waits for the device.
    """

    def __init__(
        self,
        library: Library,
        owner: Any,
        start: tuple[DeviceBlock, int],
        shape: Shape,
        strides: Shape,
        dtype: DType,
    ) -> None:
        self.library, self.owner = library, owner  # the owner keeps the memory alive
        self.block, self.offset = start
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.location: Location | None = None  # what `locate` has given

    @property
    def device(self) -> str:
        return self.library.backend.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def is_c_ordered(self) -> bool:
        return _is_c_ordered(self.shape, self.strides, self.dtype.itemsize)

    def locate(self) -> Location:
        """For joins: its shape, strides and type as one key, its bank, and its address there."""
        bank, address = self.library.backend.bank(self.block, self.offset)
        self.location = _header(self.shape, self.strides, self.dtype), bank, address
        return self.location

    def span(self) -> Span:
        """From the lowest byte to the highest."""
        if self.is_c_ordered:
            return Span(self.block, self.offset, self.nbytes)
        low, high = View(_NOWHERE, self.offset, self.shape, self.strides, self.dtype).reach()
        return Span(self.block, low, high - low)

    def numpy(self) -> Array:
        """A copy on the host, once the work that makes the array is done."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        block, low, nbytes = self.span()
        skipped = low % 4  # copies start on a word
        content = result_pool.empty((skipped + nbytes,), np.dtype(np.uint8))
        for first in range(0, content.size, _PIECE_BYTES):
            piece = content[first : first + _PIECE_BYTES]
            transfer = (piece, Span(block, low - skipped + first, piece.size))
            self.library.backend.submit(None, (), [transfer], self.library.stream())
        start = self.offset - low + skipped
        values = np.ndarray(self.shape, self.dtype, content, start, self.strides)
        return values if nbytes == self.nbytes and not start else values.copy("K")

    def __getitem__(self, index: Any) -> DeviceArray:
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
            if not (is_integer or item is None or item is ... or isinstance(item, slice)):
                raise DTypeError(f"an index is {item!r}; expected integers, slices, ... or None")
        dummy, start = _dummy(self.shape, self.strides)
        view = dummy[items if ... in items else (*items, ...)]
        shift = view.ctypes.data - start if view.size else 0
        return self.restrided(view.shape, view.strides, shift)

    def transpose(self, *axes: Any) -> DeviceArray:
        # Axis i has extent i, so that the shape after NumPy's transpose is the permutation.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        view = View(_NOWHERE, 0, self.shape, self.strides, self.dtype).transpose(order)
        return self.restrided(view.shape, view.strides)

    def reshape(self, *shape: Any) -> DeviceArray:
        shape = np.broadcast_to(False, self.shape).reshape(*shape).shape
        if (strides := reshaped_strides(self.shape, self.strides, shape)) is None:
            raise ShapeError(f"an array with strides {self.strides} has no view of shape {shape}")
        return self.restrided(shape, strides)

    def restrided(self, shape: Shape, strides: Shape, shift: int = 0) -> DeviceArray:
        """Nothing checks that the view stays within the array."""
        start = (self.block, self.offset + shift)
        return DeviceArray(self.library, self.owner, start, shape, strides, self.dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a zero-dimensional array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *arguments: Any, **keywords: Any) -> Array:
        raise DTypeError(f"the array is on {self.device}; call its numpy() to copy it to the host")

    def __reduce__(self) -> tuple[Any, ...]:
        raise DTypeError(f"the array is on {self.device}; pickle what its numpy() gives")

    def __repr__(self) -> str:
        return f"<abut.DeviceArray of shape {self.shape} and type {self.dtype}, on {self.device}>"


class Library:
    """Who owns a kind of array on one device, and in what order work on it runs. Here, abut."""

    def __init__(self, backend: GpuBackend) -> None:
        self.backend = backend

    def __str__(self) -> str:
        return f"a DeviceArray on {self.backend.name}"

    def adopt(self, array: Any) -> DeviceArray:
        """One of the library's arrays as a `DeviceArray` on the same memory."""
        adopted: DeviceArray = array
        return adopted

    def start(self, array: Any) -> tuple[DeviceBlock, int]:
        """Where an array's first element lies."""
        return array.block, array.offset

    def header(self, array: Any) -> Hashable:
        """All that checks look at, other than its class. None if nothing can be told from that."""
        return array.library, array.shape, array.strides, array.dtype, array.offset % 4

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> Any:
        """A new array of the library's, with dense `strides`."""
        lease = self.backend.pool.lease(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, lease, lease.span[:2], shape, strides, dtype)

    def empty_like(self, array: Any) -> Any:
        """A new, dense array of the library's, with its axes in the same order in memory."""
        shape, dtype = array.shape, array.dtype
        return self.empty(shape, dtype, _packed_strides(shape, array.strides, dtype.itemsize))

    def stream(self) -> int | None:
        """The CUDA stream on which the caller works, if it is not the back end's own."""
        return None

    def before_use(self, arrays: Sequence[Any]) -> None:
        """Makes the queue wait for work elsewhere on the arrays."""

    def after_writing(self, arrays: Sequence[Any]) -> None:
        """Lets work elsewhere wait for what is in the queue."""

    def upload(self, arrays: Sequence[Array]) -> list[Any]:
        """Copies of host arrays, each with its axes in the same order in memory."""
        results, transfers = [], []
        for array in arrays:
            order = _order(array.shape, array.strides)
            strides = dense_strides(array.shape, array.itemsize, order)
            results.append(self.empty(array.shape, array.dtype, strides))
            transfers.append((array.transpose(order), self.adopt(results[-1]).span()))
        sizes = list(map(operator.attrgetter("nbytes"), arrays))
        for batch in in_batches(sizes, KEPT_STAGING_BYTES):
            self.backend.submit(None, transfers[batch], (), self.stream())
        return results


own_library = functools.cache(Library)


@functools.lru_cache(256)
def _dummy(shape: Shape, strides: Shape) -> tuple[Array, int]:
    """An array and its address, on which NumPy works out views. No element is ever touched."""
    dummy = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    return dummy, dummy.ctypes.data


@functools.lru_cache(256)
def _packed_strides(shape: Shape, strides: Shape, itemsize: int) -> Shape:
    return dense_strides(shape, itemsize, _order(shape, strides))


def _order(shape: Shape, strides: Shape) -> list[int]:
    return View(_NOWHERE, 0, shape, strides, np.dtype(np.uint8)).order()


@functools.lru_cache(256)
def _header(shape: Shape, strides: Shape, dtype: DType) -> str:
    """A string, since that keeps its hash."""
    return f"{shape}{strides}{dtype.str}{dtype.num}"


@functools.lru_cache(256)  # a model's run asks several times
def _is_c_ordered(shape: Shape, strides: Shape, itemsize: int) -> bool:
    pairs = zip(shape, strides, dense_strides(shape, itemsize), strict=True)
    return 0 in shape or all(extent == 1 or own == dense for extent, own, dense in pairs)
