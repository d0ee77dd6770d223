"""The Vulkan runtime, on wgpu. It serves Metal and DirectX 12 alike.

wgpu's Python layer costs more for each command than a small kernel takes, sleeps while it waits,
and cannot compile a shader without bounds checks. So those three go to its C interface.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import GPUShaderModule
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib
from wgpu.backends.wgpu_native.extras import set_instance_extras

from abut.backends import cache
from abut.backends.gpu import wgsl
from abut.backends.gpu.backend import Adapter, GpuBackend, SpanCopy, Staging
from abut.backends.gpu.executable import Sizing
from abut.backends.gpu.memory import GRAIN, DeviceBlock, in_batches
from abut.backends.gpu.process import Holder
from abut.backends.gpu.program import LARGEST_INDEX, Call, argument_table, recent_trace
from abut.backends.gpu.render import ENTRY
from abut.ir.errors import DeviceError
from abut.ir.spec import Array, ceil_divide, round_up
from abut.ir.step import Kernel
from abut.ir.target import Target
from abut.ir.view import Table

# What WebGPU promises of every device.
BASELINE_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
}
_FEATURES = {"shader-int64": "int64", "shader-f64": "float64"}
# wgpu does not tell how many multiprocessors there are, and too high a guess costs little.
_MULTIPROCESSORS = {"DiscreteGPU": 128, "IntegratedGPU": 16, "Unknown": 16, "CPU": 2}
# Drivers reset a GPU that is busy for a second or two. A slow multiprocessor does this in a tenth.
_FLOPS_PER_SUBMISSION = 2 << 30
_SPIN_SECONDS = 0.01
_USAGE = wgpu.BufferUsage


def adapters(interface: str) -> list[Adapter]:
    if "XDG_RUNTIME_DIR" not in os.environ:
        # With no desktop, Mesa's layer that picks the screen's GPU only prints errors.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with contextlib.suppress(RuntimeError):  # the program has used wgpu already
        set_instance_extras(backends=["Primary"])  # looking for OpenGL is slow and noisy
    offered = wgpu.gpu.enumerate_adapters_sync()
    found = [one for one in offered if one.info["backend_type"] == interface]
    found.sort(key=lambda adapter: -_multiprocessors(adapter))
    return [
        Adapter(one.info["device"], _is_software(one), functools.partial(VulkanBackend, one))
        for one in found
    ]


def _is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def _multiprocessors(adapter: Any) -> int:
    return _MULTIPROCESSORS.get(adapter.info["adapter_type"], _MULTIPROCESSORS["Unknown"])


class _Pipeline(NamedTuple):
    pipeline: Any
    layout: Any
    memories: list[int]  # of each storage binding


class _Dispatches(Holder):
    """wgpu cannot replay a command buffer, so the next ones are encoded while the GPU works."""

    def __init__(self, kernels: list[tuple[Any, Any]], uniforms: Any, blank: Array) -> None:
        self.kernels, self.uniforms, self.blank = kernels, uniforms, blank  # pipelines and groups
        self.submissions: list[list[tuple[Any, ...]]] = []
        self.encoded: list[Any] = []
        self.is_open = False


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _note_status(status: int, message: Any, slot: Any, unused: Any) -> None:
    ffi.cast("int *", slot)[0] = status


def _finished(encoder: Any) -> Any:
    return ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)


class VulkanBackend(GpuBackend):
    def __init__(self, adapter: Any, name: str) -> None:
        choice = os.environ.get("ABUT_VULKAN_LIMITS", "")
        if choice not in ("", "baseline"):
            raise DeviceError(f"ABUT_VULKAN_LIMITS is {choice!r}; expected 'baseline' or nothing")
        features = [] if choice else sorted(adapter.features & _FEATURES.keys())
        self._device = adapter.request_device_sync(
            required_features=features, required_limits=BASELINE_LIMITS if choice else {}
        )
        limits = self._device.limits
        target = Target(
            name.partition(":")[0],
            16,
            _multiprocessors(adapter),
            features=frozenset(_FEATURES[feature] for feature in features),
            group_threads=min(limits["max-compute-invocations-per-workgroup"], 256),
            group_bytes=limits["max-compute-workgroup-storage-size"],
            bindings=limits["max-storage-buffers-per-shader-stage"],
            binding_bytes=min(limits["max-storage-buffer-binding-size"], LARGEST_INDEX) & -GRAIN,
            block_bytes=min(limits["max-buffer-size"], 1 << 40) & -GRAIN,
            table_bytes=1 << 24,
        )
        # wgpu does not tell the size of the memory either.
        super().__init__(name, target, 16 * target.binding_bytes)
        self._most_groups = limits["max-compute-workgroups-per-dimension"]
        self._spin_seconds = 0 if _is_software(adapter) else _SPIN_SECONDS
        self._unmapped: list[DeviceBlock] = []  # staging buffers that the device is using

    def _buffer(self, nbytes: int, usage: int, is_mapped: bool = False) -> DeviceBlock:
        try:
            buffer = self._device.create_buffer(
                size=nbytes, usage=usage, mapped_at_creation=is_mapped
            )
        except wgpu.GPUError as error:
            raise MemoryError(f"{self.name} cannot allocate {nbytes:,} bytes") from error
        return DeviceBlock(buffer, nbytes, type(buffer).destroy)

    def _create(self, nbytes: int) -> DeviceBlock:
        return self._buffer(nbytes, _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST)

    def _create_staging(self, nbytes: int, is_upload: bool) -> Staging:
        upload, download = _USAGE.MAP_WRITE | _USAGE.COPY_SRC, _USAGE.MAP_READ | _USAGE.COPY_DST
        block = self._buffer(nbytes, upload if is_upload else download, is_mapped=True)
        handle = block.handle._internal

        def mapped() -> Array:
            start = libf.wgpuBufferGetMappedRange(handle, 0, nbytes)
            return np.frombuffer(ffi.buffer(start, nbytes), np.uint8)

        return Staging(block, mapped)

    def _compile(
        self, variant: tuple[Kernel, tuple[bool, ...], tuple[wgsl.BoundMemory, ...]]
    ) -> _Pipeline:
        kernel, aligned, memories = variant
        shader, device = wgsl.render(recent_trace(kernel), aligned, memories), self._device
        if len(shader.bindings) > self.target.bindings:
            raise DeviceError(
                f"a kernel needs {len(shader.bindings)} bindings; "
                f"{self.name} has {self.target.bindings}"
            )
        cache.dump(shader.source)
        kinds = ["storage" if written else "read-only-storage" for _, written in shader.bindings]
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for n, kind in enumerate(["uniform", *kinds])
            ]
        )
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._unchecked_module(shader.source), "entry_point": ENTRY},
        )
        return _Pipeline(pipeline, layout, [memory for memory, _ in shader.bindings])

    def _unchecked_module(self, source: str) -> Any:
        text, chained = ffi.new("char[]", source.encode()), ffi.new("WGPUShaderSourceWGSL *")
        chained.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        chained.code = (text, len(text) - 1)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", chained)
        module = libf.wgpuDeviceCreateShaderModuleTrusted(self._device._internal, descriptor, 0)
        return GPUShaderModule("", module, self._device)

    def bind(
        self, calls: Sequence[Call], table: Table | None, is_open: bool = False
    ) -> _Dispatches:
        variants, windows, arguments = [], [], []
        for call in calls:
            ranges, offsets = zip(*map(self._window, call.spans, call.views), strict=True)
            windows.append(distinct := list(dict.fromkeys(ranges)))
            # wgpu wants every range of a buffer writable if one is.
            written = {buffer for buffer, _, _ in itertools.compress(ranges, call.writes)}
            memories = [wgsl.BoundMemory(distinct.index(one), one[0] in written) for one in ranges]
            variants.append((call.step.kernel, call.aligned, tuple(memories)))
            arguments.append(call.arguments(offsets))
        blank = argument_table(arguments)
        usage, pitch = _USAGE.UNIFORM | _USAGE.COPY_DST, blank.shape[1]
        uniforms = self._device.create_buffer_with_data(data=blank, usage=usage)

        kernels = []
        for number, (pipeline, layout, bound) in enumerate(self.kernels(variants)):
            resources = [(uniforms, number * pitch, pitch), *(windows[number][n] for n in bound)]
            entries = [
                {"binding": n, "resource": {"buffer": buffer, "offset": offset, "size": size}}
                for n, (buffer, offset, size) in enumerate(resources)
            ]
            kernels.append(
                (pipeline, self._device.create_bind_group(layout=layout, entries=entries))
            )
        commands = _Dispatches(kernels, uniforms, blank)
        self._count(commands, [call.groups for call in calls], [call.step.cost for call in calls])
        commands.is_open = is_open
        return commands

    def resize(self, commands: _Dispatches, sizing: Sizing) -> None:
        self._device.queue.write_buffer(commands.uniforms, 0, sizing.arguments(commands.blank))
        self._count(commands, sizing.groups, sizing.costs)

    def _count(self, commands: _Dispatches, groups: list[int], costs: list[int]) -> None:
        dispatches = []
        for (pipeline, bindings), count in zip(commands.kernels, groups, strict=True):
            rows = ceil_divide(count, self._most_groups)
            dispatches.append(
                (pipeline._internal, bindings._internal, ceil_divide(count, rows), rows)
            )
        batches = in_batches(costs, _FLOPS_PER_SUBMISSION * self.target.threads)
        commands.submissions = [dispatches[batch] for batch in batches]

    def _window(self, span: Any, view: Any) -> tuple[tuple[Any, int, int], int]:
        """The range to bind for a view, if need be less than its block, and its offset there."""
        block, limit = span.block, self.target.binding_bytes
        start = 0 if block.nbytes <= limit else max(span.offset + view.reach()[0], 0) & -GRAIN
        size = min(block.nbytes - start, limit)
        return (block.handle, start, size), span.offset + view.offset - start

    def update(self, table: Table) -> None:
        block, offset, _ = self._constants[table]
        self._device.queue.write_buffer(block.handle, offset, table.constant)

    def _execute(
        self,
        before: Sequence[SpanCopy],
        commands: Any,
        after: Sequence[SpanCopy],
        stream: int | None,
    ) -> None:
        submissions = [[one] for one in self._take(commands)] or [[]]
        for source, (block, offset, _) in before:
            if isinstance(source.block.handle, np.ndarray):
                self._device.queue.write_buffer(block.handle, offset, source.block.handle)
        if before := [one for one in before if not isinstance(one[0].block.handle, np.ndarray)]:
            submissions[0].insert(0, self._encode_copies(before))
        if after:
            submissions[-1].append(self._encode_copies(after))
        for buffers in submissions:
            libf.wgpuQueueSubmit(self._device.queue._internal, len(buffers), buffers)
        if commands and self._unmapped and not commands.is_open:  # so a wait follows
            commands.encoded = self._take(commands)

    def _take(self, commands: _Dispatches | None) -> list[Any]:
        if commands is None:
            return []
        encoded, commands.encoded = commands.encoded, []
        return encoded or [self._encode(dispatches) for dispatches in commands.submissions]

    def _encoder(self) -> Any:
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device._internal, ffi.NULL)
        return ffi.gc(encoder, lib.wgpuCommandEncoderRelease)

    def _encode(self, dispatches: Sequence[tuple[Any, ...]]) -> Any:
        encoder = self._encoder()
        recorder = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
        for pipeline, group, columns, rows in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(recorder, pipeline)
            lib.wgpuComputePassEncoderSetBindGroup(recorder, 0, group, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(recorder, columns, rows, 1)
        lib.wgpuComputePassEncoderEnd(recorder)
        lib.wgpuComputePassEncoderRelease(recorder)
        return _finished(encoder)

    def _encode_copies(self, copies: Sequence[SpanCopy]) -> Any:
        """Copies are of whole words, for which every block has room."""
        encoder = self._encoder()
        for (source, start, nbytes), (target, offset, _) in copies:
            for block in (source, target):
                if not block.handle.usage & _USAGE.STORAGE and block not in self._unmapped:
                    libf.wgpuBufferUnmap(block.handle._internal)
                    self._unmapped.append(block)
            places = (source.handle._internal, start, target.handle._internal, offset)
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *places, round_up(nbytes, 4))
        return _finished(encoder)

    def _wait(self, stream: int | None) -> None:
        """Also gives the staging back to the host."""
        blocks, self._unmapped = self._unmapped, []
        statuses, device = ffi.new("int[]", len(blocks)), self._device._internal
        for number, block in enumerate(blocks):
            is_upload = block.handle.usage & _USAGE.MAP_WRITE
            mode = wgpu.MapMode.WRITE if is_upload else wgpu.MapMode.READ
            notice = (ffi.NULL, lib.WGPUCallbackMode_AllowProcessEvents, _note_status)
            libf.wgpuBufferMapAsync(
                block.handle._internal, mode, 0, block.nbytes, (*notice, statuses + number)
            )
        try:
            deadline = time.perf_counter() + self._spin_seconds
            while time.perf_counter() < deadline and not lib.wgpuDevicePoll(device, 0, ffi.NULL):
                pass
        finally:  # even on Ctrl-C, since the callback writes to `statuses`
            libf.wgpuDevicePoll(device, 1, ffi.NULL)
        if any(status != lib.WGPUMapAsyncStatus_Success for status in statuses):
            raise DeviceError(f"{self.name} was lost while it ran")
