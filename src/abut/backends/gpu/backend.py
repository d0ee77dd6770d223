"""What the GPU runtimes share: constants, staging, compiled kernels and submission."""

from __future__ import annotations

import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from abut.backends.cpu.machine import thread_count
from abut.backends.gpu import process
from abut.backends.gpu.executable import GpuExecutable, Sizing
from abut.backends.gpu.memory import (
    GRAIN,
    KEPT_STAGING_BYTES,
    DeviceBlock,
    DevicePool,
    Span,
    in_batches,
    laid_out,
)
from abut.backends.gpu.program import Call, GpuProgram
from abut.backends.idle import release_all
from abut.backends.interface import MemoryMap, Place
from abut.ir import control
from abut.ir.errors import DeviceError
from abut.ir.spec import Array, round_up
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import Buffer, Table

# Memory of the caller's, on the host or on the device, and the span that it goes to or comes from.
Transfer: TypeAlias = tuple[Array | Span, Span]
SpanCopy: TypeAlias = tuple[Span, Span]  # from, to

_BYTES_PER_COPIER, _MOST_COPIERS = 1 << 20, 4
_MOST_HANDED_BYTES = 64 << 10
_cores = functools.cache(thread_count)
_copiers = ThreadPoolExecutor(_MOST_COPIERS - 1)


class Adapter(NamedTuple):
    """A device that a driver offers."""

    description: str
    is_software: bool
    open: Callable[[str], GpuBackend]
    obstacle: str = ""  # why abut cannot use it


class Staging(NamedTuple):
    """Host memory that the device can copy from or to."""

    block: DeviceBlock
    bytes: Callable[[], Array]  # valid from one wait to the next submission


class GpuBackend(process.Holder, ABC):
    """One device with one queue. A lock makes its submissions one at a time."""

    def __init__(self, name: str, target: Target, memory_bytes: int) -> None:
        self.name, self.target = name, target
        self.lock = threading.RLock()
        self.pool = DevicePool(self.allocate, target.block_bytes, memory_bytes // 16)
        self._constants = weakref.WeakKeyDictionary[Buffer, Span]()
        self._kernels: dict[Hashable, Any] = {}
        self._staging: dict[bool, Staging] = {}

    # What each runtime does in its own way. All but the first two are called under the lock.

    @abstractmethod
    def _create(self, nbytes: int) -> DeviceBlock:
        """Raises MemoryError if the device is full."""

    @abstractmethod
    def _compile(self, variant: Any) -> Any: ...

    @abstractmethod
    def _create_staging(self, nbytes: int, is_upload: bool) -> Staging: ...

    @abstractmethod
    def bind(
        self, calls: Sequence[Call], table: Table | None, is_open: bool = False
    ) -> process.Holder:
        """Commands that make `calls`, as often as they are executed. They keep no block alive.

        The content of `table` may change in between, with notice through `update`. Open commands
        may be given other sizes.
        """

    @abstractmethod
    def resize(self, commands: Any, sizing: Sizing) -> None:
        """For the next execution of open commands. It does not wait for earlier ones."""

    @abstractmethod
    def update(self, table: Table) -> None:
        """Lets the next commands see a table's new content, without waiting for earlier ones."""

    @abstractmethod
    def _execute(
        self,
        before: Sequence[SpanCopy],
        commands: Any,
        after: Sequence[SpanCopy],
        stream: int | None,
    ) -> None: ...

    @abstractmethod
    def _wait(self, stream: int | None) -> None: ...

    def allocate(self, nbytes: int) -> Span:
        process.check()
        if nbytes > self.target.block_bytes:
            raise DeviceError(
                f"{nbytes:,} bytes are needed in one piece; {self.name} allows "
                f"{self.target.block_bytes:,}"
            )
        for _ in range(2):
            try:
                return Span(self._create(round_up(max(nbytes, 1), GRAIN)), 0, nbytes)
            except MemoryError:
                release_all()
        raise DeviceError(f"{self.name} has no room for {nbytes:,} more bytes")

    def bank(self, block: DeviceBlock, offset: int) -> tuple[Span, int]:
        """The memory that a kernel binds to reach an array, and the array's address in it."""
        is_in_reach = "long pointers" in self.target.features
        start = 0 if is_in_reach or block.nbytes <= self.target.binding_bytes else offset & -GRAIN
        return Span(block, start, 0), offset - start

    def prepare(
        self, steps: Sequence[Step], places: Mapping[Buffer, Place], table: Table | None = None
    ) -> GpuProgram:
        """`table` is a constant whose content each run may replace."""
        return GpuProgram(self, steps, places, table)

    def link(self, steps: control.Block[Step], layout: MemoryMap) -> GpuExecutable:
        flat = control.leaves(steps)
        assert all(isinstance(step, Step) for step in steps)
        return GpuExecutable(self, flat, layout)

    def resident(self, buffers: Iterable[Buffer]) -> dict[Buffer, Span]:
        """Where constants lie on the device. Each is uploaded once, and stays while it lives."""
        process.check()
        wanted = dict.fromkeys(buffers)
        with self.lock:
            missing = [buffer for buffer in wanted if buffer not in self._constants]
            limit = min(self.target.binding_bytes, KEPT_STAGING_BYTES)
            for batch in in_batches([buffer.nbytes for buffer in missing], limit):
                spans = laid_out(self.allocate, [buffer.nbytes for buffer in missing[batch]])
                placed: dict[Any, Span] = dict(zip(missing[batch], spans, strict=True))
                # A join has only tables, which go up without a wait.
                if large := [one for one in placed if not isinstance(one, Table)]:
                    self.submit(None, [(buffer.constant, placed[buffer]) for buffer in large])
                self._constants.update(placed)
                for table in placed.keys() - large:
                    self.update(table)
            return {buffer: self._constants[buffer] for buffer in wanted}

    def submit(
        self,
        commands: object,
        inbound: Sequence[Transfer] = (),
        outbound: Sequence[Transfer] = (),
        stream: int | None = None,
    ) -> None:
        """Queues the transfers in, the commands and the transfers out. Waits if any is staged.

        An array to be written is C-ordered. `stream` is a CUDA stream, instead of the own queue.
        """
        process.check()
        with self.lock:
            if all(type(one) is Span and one.nbytes for one, _ in (*inbound, *outbound)):
                copies: Any = (inbound, [copy[::-1] for copy in outbound])
                self._execute(copies[0], commands, copies[1], stream)
                return
            try:
                self._with_transfers(commands, inbound, outbound, stream)
            except BaseException:
                # After Ctrl-C, for example, the device may still be using the staging buffers.
                self._staging.clear()
                raise
            for is_upload, staging in list(self._staging.items()):
                if staging.block.nbytes > KEPT_STAGING_BYTES:
                    del self._staging[is_upload]

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for all that is in the device's own queue, or in a CUDA stream."""
        process.check()
        with self.lock:
            self._wait(stream)

    def kernels(self, variants: Sequence[Hashable]) -> list[Any]:
        """What `_compile` makes of each variant. Drivers compile without the GIL."""
        if missing := [one for one in dict.fromkeys(variants) if one not in self._kernels]:
            with ThreadPoolExecutor() as workers:
                self._kernels.update(zip(missing, workers.map(self._compile, missing), strict=True))
        return [self._kernels[variant] for variant in variants]

    def _with_transfers(
        self,
        commands: object,
        inbound: Sequence[Transfer],
        outbound: Sequence[Transfer],
        stream: int | None,
    ) -> None:
        after, downloads = self._staged(outbound, False)
        if commands is not None and not downloads:  # then a small table is not worth a wait
            inbound = [(_handed_over(one), span) for one, span in inbound]
        before, uploads = self._staged(inbound, True)
        for array, staged in uploads:
            _copy(array, self._on_host(staged, array, True))
        self._execute(before, commands, [copy[::-1] for copy in after], stream)
        if uploads or downloads:
            self._wait(stream)
        for array, staged in downloads:
            _copy(self._on_host(staged, array, False), array)

    def _staged(
        self, transfers: Sequence[Transfer], is_upload: bool
    ) -> tuple[list[SpanCopy], list[tuple[Array, Span]]]:
        """The transfers with staging in the place of host arrays, and each array with its own."""

        def staging(nbytes: int) -> Span:
            if is_upload not in self._staging or self._staging[is_upload].block.nbytes < nbytes:
                size = 1 << nbytes.bit_length() if nbytes < KEPT_STAGING_BYTES else nbytes
                self._staging[is_upload] = self._create_staging(size, is_upload)
            return Span(self._staging[is_upload].block, 0, nbytes)

        copies = [(one, span) for one, span in transfers if isinstance(one, Span) and one.nbytes]
        hosted = [(one, span) for one, span in transfers if not isinstance(one, Span) and one.size]
        staged = laid_out(staging, [array.nbytes for array, _ in hosted]) if hosted else []
        pairs = list(zip(hosted, staged, strict=True))
        copies += [(own, span.part(0, own.nbytes)) for (_, span), own in pairs]
        return copies, [(array, own) for (array, _), own in pairs]

    def _on_host(self, staged: Span, like: Array, is_upload: bool) -> Array:
        return np.ndarray(like.shape, like.dtype, self._staging[is_upload].bytes(), staged.offset)


def _handed_over(source: Array | Span) -> Array | Span:
    """A small host array as a block of whole words, which a driver takes in without staging."""
    if isinstance(source, Span) or source.nbytes > _MOST_HANDED_BYTES:
        return source
    content = source.tobytes().ljust(round_up(source.nbytes, 4), b"\0")
    return Span(DeviceBlock(np.frombuffer(content, np.uint8), len(content)), 0, len(content))


def _copy(source: Array, target: Array) -> None:
    """Into a C-ordered target. One core copies more slowly than the bus to a GPU does."""
    count = min(source.nbytes // _BYTES_PER_COPIER, _MOST_COPIERS)
    if count < 2 or not source.flags.c_contiguous or (count := min(count, _cores())) < 2:
        target[...] = source
        return
    first, *others = zip(
        *(np.array_split(x.reshape(-1), count) for x in (target, source)), strict=True
    )
    copies = [_copiers.submit(np.copyto, *pair) for pair in others]
    try:
        np.copyto(*first)
    finally:
        wait(copies)
