"""Keeps a model's large constants in a file, whose pages count only while something reads them.

Kernels read most weights in a packed form, but the plain one is needed again to pack another or to
pickle. The model's own file cannot serve: a mapping shows what is later written over it, and faults
once it is cut short. So the weights are copied to a file that has no name and is written only once.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import mmap
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypeAlias

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.spec import Array, Shape, round_up
from abut.ir.view import ALIGNMENT, HUGE_PAGE, aligned_bytes

Keep: TypeAlias = Callable[[Array], Array]  # gives the same values, wherever they are best kept

LEAST_BYTES = 64 << 10  # of a constant that goes to the file
PIECE_BYTES = 256 << 10  # copied at a time, so that they stay in a core's cache
_UNSTORED_BYTES = 1 << 20  # a model with no more than this is not worth a file
_MAPPING_BYTES = 64 << 20


class MemoryWarning(UserWarning):
    """No file could take a model's weights, so they stay in memory beside their packed forms."""


class Store:
    """Serves one load, in one thread. Its arrays outlive it, and the file goes with the last."""

    def __init__(self) -> None:
        self._folder = os.environ.get("ABUT_WEIGHTS_DIR") or _usual_folder()
        self._is_usable = self._folder != "none" and sys.platform != "win32"
        self._file: IO[bytes] | None = None
        self._mapping: _Mapping | None = None
        self._offered = self._end = 0

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._file.close()

    def keep(self, values: Array) -> Array:
        """The values, in the file if they are large. A broadcast is smaller as it is."""
        if values.nbytes < LEAST_BYTES or values.dtype.hasobject:
            return values
        is_broadcast = any(
            n > 1 and not s for n, s in zip(values.shape, values.strides, strict=True)
        )
        if is_broadcast or (values.flags.c_contiguous and _mapping_of(values)):
            return values
        stored = self._stored(values.nbytes, in_pieces(values))
        if stored is None:
            return values
        release(values)
        return stored.view(values.dtype).reshape(values.shape)

    def gather(self, shape: Shape, dtype: DType, pieces: Callable[[], Iterable[bytes]]) -> Array:
        """An array from its bytes, which `pieces` gives from the start each time it is called."""
        nbytes, filled = math.prod(shape) * dtype.itemsize, 0
        if (flat := self._stored(nbytes, pieces())) is None:
            flat = aligned_bytes(nbytes)
            for piece in pieces():
                flat[filled : (filled := filled + len(piece))] = np.frombuffer(piece, np.uint8)
        return flat.view(dtype).reshape(shape)

    def _stored(self, nbytes: int, pieces: Iterable[Any]) -> Array | None:
        """None leaves the bytes to memory."""
        self._offered += nbytes
        if not self._is_usable or self._offered <= _UNSTORED_BYTES:
            return None
        try:
            return self._append(nbytes, pieces)
        except OSError as error:
            self._is_usable = False
            message = (
                f"weights stay in memory, as {self._folder or 'the temporary folder'} cannot take "
                f"them ({error.strerror}); set ABUT_WEIGHTS_DIR to another folder, or to none"
            )
            warnings.warn(message, MemoryWarning, stacklevel=1)
            return None

    def _append(self, nbytes: int, pieces: Iterable[Any]) -> Array:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        descriptor, start = self._file.fileno(), round_up(self._end, ALIGNMENT)
        disk, end = os.fstatvfs(descriptor), start + nbytes
        if disk.f_bavail * disk.f_frsize - nbytes < end:
            raise OSError(errno.ENOSPC, "they would fill more than half of its free space")
        # Written, not mapped: a full disk is then an error, where a mapping would fault.
        self._file.seek(start)
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[self._file.write(rest) :]
        if self._mapping is None or end > self._mapping.span.stop:
            first = start - start % HUGE_PAGE
            self._mapping = _Mapping(descriptor, range(first, max(end, first + _MAPPING_BYTES)))
        self._end, first = end, self._mapping.span.start
        return np.asarray(self._mapping)[start - first : end - first]


def release(values: Array) -> None:
    """Drops the pages of stored values from the process. They come back when they are next read."""
    if mapping := _mapping_of(values):
        mapping.release(*np.lib.array_utils.byte_bounds(values))


def lent(values: Array) -> Array:
    """A view for a reader that does not say when it is done. Its end releases the values."""
    weakref.finalize(view := values.view(), release, values)
    return view


class _Mapping:
    """A mapping of part of the file. Python's own would each hold a descriptor open."""

    def __init__(self, descriptor: int, span: range) -> None:
        self.span, library = span, _library()
        self._address = library.mmap(
            None, len(span), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, span.start
        )
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        # Threads may still be running a model while the interpreter exits.
        weakref.finalize(self, library.munmap, self._address, len(span)).atexit = False
        data = (self._address, True)  # read-only
        self.__array_interface__ = {"shape": (len(span),), "typestr": "u1", "data": data}

    def release(self, low: int, high: int) -> None:
        """A read maps the pages around it too, up to a huge page's worth."""
        low = max(low - low % HUGE_PAGE, self._address)
        high = min(round_up(high, HUGE_PAGE), self._address + len(self.span))
        _library().madvise(low, high - low, mmap.MADV_DONTNEED)


def _mapping_of(values: Any) -> _Mapping | None:
    while isinstance(values, np.ndarray):
        values = values.base
    return values if isinstance(values, _Mapping) else None


def in_pieces(values: Array) -> Iterator[Array]:
    """The bytes in C order."""
    if values.nbytes <= PIECE_BYTES or values.flags.c_contiguous:
        yield np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    elif len(values) == 1:
        yield from in_pieces(values[0])
    else:
        for half in np.array_split(values, 2):
            yield from in_pieces(half)


def _usual_folder() -> str | None:
    """/tmp often lies in memory, and /var/tmp is meant for large files. None is Python's choice."""
    return None if os.environ.get("TMPDIR") or not os.access("/var/tmp", os.W_OK) else "/var/tmp"


@functools.cache
def _library() -> ctypes.CDLL:
    library, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    library.mmap.argtypes = (*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    library.mmap.restype = ctypes.c_void_p
    library.munmap.argtypes, library.madvise.argtypes = span, (*span, ctypes.c_int)
    return library
