"""The OpenCL runtime, on pyopencl."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from abut.backends import cache
from abut.backends.gpu.backend import Adapter, GpuBackend, SpanCopy, Staging
from abut.backends.gpu.c import OpenClC
from abut.backends.gpu.executable import Sizing
from abut.backends.gpu.memory import GRAIN, DeviceBlock
from abut.backends.gpu.process import Holder
from abut.backends.gpu.program import LARGEST_INDEX, Call, argument_table, recent_trace
from abut.backends.gpu.render import ENTRY
from abut.ir.errors import DeviceError
from abut.ir.spec import Array
from abut.ir.step import Kernel
from abut.ir.target import Target
from abut.ir.view import Table

_LEAST_GROUP_THREADS, _MOST_GROUP_THREADS = 128, 256


def adapters() -> list[Adapter]:
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:  # which is how the loader says that there is no driver
        return []
    usable = [one for one in found if one.compiler_available and one.profile == "FULL_PROFILE"]
    usable.sort(
        key=lambda device: (
            bool(_obstacle(device)),
            _is_software(device),
            -device.max_compute_units,
        )
    )
    return [
        Adapter(
            device.name.strip(),
            _is_software(device),
            functools.partial(_open, device),
            _obstacle(device),
        )
        for device in usable
    ]


def _is_software(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def _obstacle(device: Any) -> str:
    if (most := device.max_work_group_size) >= _LEAST_GROUP_THREADS:
        return ""
    return (
        f"the OpenCL device {device.name.strip()!r} has work groups of at most {most}; "
        f"abut needs {_LEAST_GROUP_THREADS}"
    )


def _open(device: Any, name: str) -> OpenClBackend:
    return OpenClBackend(name, cl.CommandQueue(cl.Context([device])))


class _Launches(Holder):
    def __init__(
        self,
        launches: list[tuple[Any, tuple[int], tuple[int]]],
        arguments: list[bytes],
        buffers: list[list[Any]],
    ) -> None:
        self.launches, self.lengths, self.buffers = launches, list(map(len, arguments)), buffers
        self.blank = argument_table(arguments)


class OpenClBackend(GpuBackend):
    """`queue` must keep its order."""

    def __init__(self, name: str, queue: Any) -> None:
        device, self.queue = queue.device, queue
        if obstacle := _obstacle(device):
            raise DeviceError(obstacle)
        doubles = ["float64"] if device.double_fp_config else []
        target = Target(
            "opencl",
            16,
            device.max_compute_units,
            features=frozenset({"long pointers", "math library", "int64", *doubles}),
            group_threads=min(device.max_work_group_size, _MOST_GROUP_THREADS),
            group_bytes=min(device.local_mem_size, 48 << 10) - 256,  # drivers keep a little
            bindings=device.max_parameter_size // 32,
            binding_bytes=LARGEST_INDEX,
            block_bytes=device.max_mem_alloc_size & -GRAIN,
            table_bytes=1 << 24,
        )
        super().__init__(name, target, device.global_mem_size)
        self._events: collections.deque[Any] = collections.deque()

    def _create(self, nbytes: int) -> DeviceBlock:
        try:
            buffer = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, nbytes)
            # Drivers find the memory only at its first use, and would fail then.
            cl.enqueue_fill_buffer(self.queue, buffer, np.uint32(0), 0, 4)
        except cl.MemoryError:
            raise MemoryError from None
        return DeviceBlock(buffer, nbytes)

    def _create_staging(self, nbytes: int, is_upload: bool) -> Staging:
        """Its handle is the mapped array, from and to which drivers copy fastest."""
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Array = cl.enqueue_map_buffer(self.queue, buffer, access, 0, nbytes, np.uint8)[0]
        return Staging(DeviceBlock(mapped, nbytes), lambda: mapped)

    def _compile(self, variant: tuple[Kernel, tuple[bool, ...]]) -> tuple[Any, int]:
        renderer = OpenClC(recent_trace(variant[0]), variant[1])
        source = renderer.render()
        cache.dump(source)
        try:
            return cl.Program(self.queue.context, source).build("-w"), renderer.group_size
        except cl.Error as error:
            raise DeviceError(f"{self.name} cannot compile a kernel: {error}") from error

    def bind(self, calls: Sequence[Call], table: Table | None, is_open: bool = False) -> _Launches:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            programs = self.kernels([(call.step.kernel, call.aligned) for call in calls])
        launches, arguments, buffers = [], [], []
        for call, (program, group_size) in zip(calls, programs, strict=True):
            kernel, spans = cl.Kernel(program, ENTRY), list(filter(None, call.spans))
            offsets = [span.offset + v.offset for span, v in zip(spans, call.views, strict=True)]
            words, handles = call.arguments(offsets), [span.block.handle for span in spans]
            if is_open:
                # Told the types, pyopencl sets arguments fifteen times as fast.
                kernel.set_scalar_arg_dtypes([np.dtype(f"V{len(words)}"), *[None] * len(handles)])
                arguments.append(words)
                buffers.append(handles)
            else:
                for number, argument in enumerate([words, *handles]):
                    kernel.set_arg(number, argument)
            launches.append((kernel, (call.groups * group_size,), (group_size,)))
        return _Launches(launches, arguments, buffers)

    def resize(self, commands: _Launches, sizing: Sizing) -> None:
        table = sizing.arguments(commands.blank)
        for number, (kernel, _, _) in enumerate(commands.launches):
            kernel.set_args(table[number, : commands.lengths[number]], *commands.buffers[number])
        pairs = zip(commands.launches, sizing.groups, strict=True)
        commands.launches = [(kernel, (n * size[0],), size) for (kernel, _, size), n in pairs]

    def update(self, table: Table) -> None:
        span = self._constants[table]
        self._keep([self._write(span.block.handle, span.offset, table.constant)])

    def _keep(self, events: Iterable[Any]) -> None:
        """The event of a copy waits when it is dropped, so each is kept until it has happened."""
        while self._events and self._events[0].command_execution_status <= 0:
            self._events.popleft()
        self._events.extend(events)

    def _write(self, buffer: Any, offset: int, values: Any) -> Any:
        return cl.enqueue_copy(self.queue, buffer, values, dst_offset=offset, is_blocking=False)

    def _execute(
        self,
        before: Sequence[SpanCopy],
        commands: Any,
        after: Sequence[SpanCopy],
        stream: int | None,
    ) -> None:
        queue, enqueue = self.queue, cl.enqueue_nd_range_kernel
        events = list(map(self._copy, before))
        try:
            for launch in commands.launches if commands else ():
                enqueue(queue, *launch)
        except cl.Error as error:
            raise DeviceError(f"{self.name} cannot launch a kernel: {error}") from error
        if events := [*events, *map(self._copy, after)]:
            self._keep(events)
        queue.flush()

    def _copy(self, copy: SpanCopy) -> Any:
        (source, start, nbytes), (target, offset, _) = copy
        if isinstance(source.handle, np.ndarray):
            return self._write(target.handle, offset, source.handle[start : start + nbytes])
        if isinstance(target.handle, np.ndarray):
            into = target.handle[offset : offset + nbytes]
            return cl.enqueue_copy(
                self.queue, into, source.handle, src_offset=start, is_blocking=False
            )
        where = {"src_offset": start, "dst_offset": offset, "byte_count": nbytes}
        return cl.enqueue_copy(self.queue, target.handle, source.handle, **where)

    def _wait(self, stream: int | None) -> None:
        self.queue.finish()
        self._events.clear()
