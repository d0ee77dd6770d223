"""Memory for large results. Fresh pages cost more than filling them, so freed blocks are kept.

A block returns when the last array on it dies. That can happen in any thread and in the middle of
any function here, so there are no locks: each change is one operation on a list or a dictionary.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from typing import Any

import numpy as np

from abut.backends import registry
from abut.backends.cpu.machine import available_bytes
from abut.ir.dtypes import DType
from abut.ir.spec import Array, Shape, round_up, size_class
from abut.ir.view import HUGE_PAGE

LEAST_BYTES = 256 << 10  # from here up, every capacity is whole pages of up to 64 KiB
IDLE_SHARE = 16  # idle blocks hold at most this fraction of the memory available

# Below this, ending one lease and starting another is a good part of a join, so it is renewed.
_RENEWED_BYTES = 1 << 20
_MAPPING_BYTES = 64 << 20
_IS_LINUX = sys.platform == "linux"


class _Block:
    """Part of a mapping, which is unmapped when its last block has gone."""

    __slots__ = ("_release", "address")

    def __init__(self, mapping: mmap.mmap, offset: int, capacity: int) -> None:
        self.address = _address(mapping) + offset
        self._release = mapping.close
        if _IS_LINUX:
            self._release = functools.partial(mapping.madvise, mmap.MADV_DONTNEED, offset, capacity)

    def __del__(self) -> None:
        self._release()


class _Pool:
    def __init__(self) -> None:
        self.idle: dict[int, list[_Block]] = {}  # by capacity, the longest unused first
        self.latest: dict[int, Any] = {}  # the last lease of each small capacity
        self.idle_bytes = 0
        self.limit = 0  # set with the first mapping
        self.spare: list[tuple[mmap.mmap, int]] = []  # the newest mapping, from its first free byte

    def take(self, capacity: int) -> _Block | None:
        try:
            block = self.idle[capacity].pop()
        except LookupError:
            return None
        self.idle_bytes -= capacity
        return block

    def give(self, capacity: int, block: _Block) -> None:
        if capacity > self.limit:
            return
        blocks = self.idle.pop(capacity, [])
        blocks.append(block)
        self.idle.setdefault(capacity, blocks)
        self.idle_bytes += capacity
        if self.idle_bytes > self.limit:
            self.shrink(self.limit)

    def shrink(self, limit: int) -> None:
        idle = self.idle.copy()
        self.idle_bytes = sum(capacity * len(blocks) for capacity, blocks in idle.items())
        for capacity in idle:
            while self.idle_bytes > limit and self.take(capacity):
                pass


def empty(shape: Shape, dtype: DType) -> Array:
    """An uninitialised C-ordered array."""
    return allocate(shape, dtype, None, math.prod(shape) * dtype.itemsize)


def allocate(shape: Shape, dtype: DType, strides: Shape | None, nbytes: int) -> Array:
    """An uninitialised array whose `strides` are dense, so that it takes `nbytes`."""
    if nbytes < LEAST_BYTES or dtype.hasobject:
        return np.ndarray(shape, dtype, None, 0, strides)
    capacity = size_class(nbytes)
    lease = _pool.latest.pop(capacity, None)
    if lease is None or sys.getrefcount(lease) > _UNSHARED:
        block = _pool.take(capacity) or _carve(capacity)
        lease = _lease_type(capacity).from_address(block.address)
        lease.block = block
    if capacity < _RENEWED_BYTES:
        _pool.latest[capacity] = lease
    return np.ndarray(shape, dtype, lease, 0, strides)


def release_memory() -> None:
    """Gives the idle blocks of the result pools back to the system and to the GPUs."""
    registry.release_pools()
    _pool.spare.clear()
    _pool.latest.clear()
    _pool.shrink(0)


@functools.cache
def _lease_type(capacity: int) -> Any:
    """The base of a result. Each view of the result keeps it alive, and its end frees the block."""
    give = _pool.give  # bound now, since globals may be gone when the last result dies

    class Lease(ctypes.c_char * capacity):  # type: ignore[misc]
        __slots__ = ("block",)

        def __del__(self) -> None:
            give(capacity, self.block)

    return Lease


def _carve(capacity: int) -> _Block:
    """A block of fresh pages. Blocks share mappings, so that small ones get huge pages too."""
    try:
        mapping, offset = _pool.spare.pop()
    except IndexError:
        mapping, offset = None, 0
    if mapping is None or offset + capacity > len(mapping):
        mapping, offset = _map(capacity)
    if offset + capacity + LEAST_BYTES <= len(mapping):
        _pool.spare[:] = [(mapping, offset + capacity)]
    return _Block(mapping, offset, capacity)


def _map(capacity: int) -> tuple[mmap.mmap, int]:
    """Private pages, and where to start in them. Huge pages are several times faster to get."""
    _pool.limit = _pool.limit or available_bytes() // IDLE_SHARE
    shared = round_up(max(capacity, _MAPPING_BYTES), HUGE_PAGE) + HUGE_PAGE
    try:
        mapping = mmap.mmap(-1, shared if _IS_LINUX else capacity, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {capacity:,} bytes for a result") from error
    if not _IS_LINUX:
        return mapping, 0
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, -_address(mapping) % HUGE_PAGE


def _address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def _references_to_a_local() -> int:
    """What `sys.getrefcount` says if nothing else holds the object. Versions of Python differ."""
    local = object()
    return sys.getrefcount(local)


_UNSHARED = _references_to_a_local()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    # A child would have to copy every page of an inherited block before writing over it.
    os.register_at_fork(after_in_child=release_memory)
