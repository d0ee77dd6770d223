"""Memory for large results. Fresh pages cost more than filling them, so freed blocks are kept.

A block returns when the last array on it dies. That can happen in any thread and in the middle of
any function here, so there are no locks.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from abut.backends.cpu.machine import available_bytes
from abut.backends.idle import IdleBlocks, release_all
from abut.ir.dtypes import DType
from abut.ir.spec import Array, Shape, round_up, size_class
from abut.ir.view import HUGE_PAGE, aligned_bytes

if sys.platform != "win32":
    import resource

LEAST_BYTES = 256 << 10  # from here up, every capacity is whole pages of up to 64 KiB
IDLE_SHARE = 16  # idle blocks hold at most this fraction of the memory available

_WARM_BYTES, _MOST_OVERSIZE = 32 << 20, 3
_MAPPING_BYTES = 64 << 20
_IS_LINUX = sys.platform == "linux"


class _Block:
    """Part of a mapping, which is unmapped when its last block has gone."""

    __slots__ = ("_release", "address", "capacity", "new_lease")
    new_lease: Callable[[], Any]  # of a block for results

    def __init__(self, mapping: mmap.mmap, offset: int, capacity: int) -> None:
        self._release = mapping.close
        if _IS_LINUX:
            self._release = functools.partial(mapping.madvise, mmap.MADV_DONTNEED, offset, capacity)
        self.address, self.capacity = _address(mapping) + offset, capacity

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.capacity,), "typestr": "u1", "data": (self.address, False)}

    def __del__(self) -> None:
        self._release()


_idle: IdleBlocks[_Block] = IdleBlocks(0)
_spare: list[tuple[mmap.mmap, int]] = []  # the newest mapping, from its first free byte
_capacity = functools.lru_cache(256)(size_class)


def empty(shape: Shape, dtype: DType) -> Array:
    """An uninitialised C-ordered array."""
    return allocate(shape, dtype, None, math.prod(shape) * dtype.itemsize)


def allocate(shape: Shape, dtype: DType, strides: Shape | None, nbytes: int) -> Array:
    """An uninitialised array whose `strides` are dense, so that it takes `nbytes`."""
    lease = None
    if nbytes >= LEAST_BYTES and not dtype.hasobject:
        capacity = _capacity(nbytes)
        # The last block is still in the caches, which those of every size in turn would not be.
        # That one of the right size is idle shows that such results do not last.
        is_warm = capacity < (latest := _idle.latest) <= _WARM_BYTES
        if is_warm and latest <= _MOST_OVERSIZE * nbytes and _idle.has(capacity):
            capacity = latest
        if block := _idle.take(capacity) or _fresh(capacity):
            lease = block.new_lease()
            lease.block = block
    # Each argument costs a percent of a mid-sized join.
    return ndarray(shape, dtype, lease, 0, strides) if strides else ndarray(shape, dtype, lease)


def lasting_zeros(shape: Shape, dtype: DType) -> Array:
    """For weights. They lie end to end on huge pages, yet each goes back alone, and at once."""
    nbytes = math.prod(shape) * dtype.itemsize
    if _IS_LINUX and nbytes >= 4 * mmap.PAGESIZE and not _has_address_limit():
        with contextlib.suppress(OSError):  # NumPy then says that there is no memory
            return ndarray(shape, dtype, np.asarray(_carve(round_up(nbytes, mmap.PAGESIZE))))
    (block := aligned_bytes(nbytes)).fill(0)
    return ndarray(shape, dtype, block)


def release_memory() -> None:
    """Gives idle results and large idle arenas back to the system and to the GPUs."""
    _spare.clear()
    release_all()


@functools.cache
def _lease_type(capacity: int) -> Any:
    """The base of a result. Each view of the result keeps it alive, and its end frees the block."""
    give = _idle.give  # bound now, since globals may be gone when the last result dies

    class Lease(ctypes.c_char * capacity):  # type: ignore[misc]
        __slots__ = ("block",)

        def __del__(self) -> None:
            give(capacity, self.block)

    return Lease


def _fresh(capacity: int) -> _Block | None:
    """None leaves the result to NumPy, and the pool empty.

    Under `ulimit -v`, whatever the pool holds could make any allocation fail, not only its own.
    """
    if _has_address_limit():
        _idle.set_limit(0)
        _spare.clear()
        return None
    _idle.set_limit(_idle_limit())
    try:
        block = _carve(capacity)
    except (OSError, OverflowError):
        release_memory()
        return None
    block.new_lease = functools.partial(_lease_type(capacity).from_address, block.address)
    return block


def _has_address_limit() -> bool:
    return sys.platform != "win32" and any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


@functools.cache
def _idle_limit() -> int:
    return available_bytes() // IDLE_SHARE


def _carve(capacity: int) -> _Block:
    """A block of fresh pages. Blocks share mappings, so that small ones get huge pages too."""
    try:
        mapping, offset = _spare.pop()
    except IndexError:
        mapping, offset = None, 0
    if mapping is None or offset + capacity > len(mapping):
        mapping, offset = _map(capacity)
    if offset + capacity + LEAST_BYTES <= len(mapping):
        _spare[:] = [(mapping, offset + capacity)]
    return _Block(mapping, offset, capacity)


def _map(capacity: int) -> tuple[mmap.mmap, int]:
    """Private pages, and where to start in them. Huge pages are several times faster to get."""
    if not _IS_LINUX:
        return mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY), 0
    shared = round_up(max(capacity, _MAPPING_BYTES), HUGE_PAGE) + HUGE_PAGE
    mapping = mmap.mmap(-1, shared, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, -_address(mapping) % HUGE_PAGE


def _address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spare.clear)
