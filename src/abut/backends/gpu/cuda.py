"""The CUDA runtime: NVRTC, and the driver in each device's primary context."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver, nvrtc

from abut.backends import cache
from abut.backends.gpu.backend import Adapter, GpuBackend, SpanCopy, Staging
from abut.backends.gpu.c import CudaC
from abut.backends.gpu.executable import Sizing
from abut.backends.gpu.memory import ALL_MEMORY, VECTOR_BYTES, DeviceBlock, Span
from abut.backends.gpu.process import Holder
from abut.backends.gpu.program import LARGEST_INDEX, Call, argument_table, recent_trace
from abut.backends.gpu.render import ENTRY
from abut.ir.errors import DeviceError
from abut.ir.spec import round_up
from abut.ir.step import Kernel
from abut.ir.target import Target
from abut.ir.view import Table

# Tables travel among a kernel's parameters, which the driver copies at the launch. They need no
# memory that must outlive it, then, not even while a graph is captured.
_TABLE_SIZES = (0, 512, 3 << 10, 9 << 10, 17 << 10, 31 << 10)
_Variant = tuple[Kernel, tuple[bool, ...], tuple[bool, ...], bool, int]  # as `CudaC` takes them
# Elsewhere three products of TF32 take longer than one of float32.
_DATA_CENTRE_CAPABILITIES = (80, 90, 100, 103)


def _checked(result: tuple[Any, ...]) -> Any:
    """The value that follows a driver call's status."""
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the CUDA device is full")
    if result[0]:
        raise DeviceError(f"CUDA reports {result[0].name}")
    return result[-1]


def adapters() -> list[Adapter]:
    try:
        _checked(driver.cuInit(0))
    except RuntimeError:  # also where there is no driver to load
        return []
    found = [_checked(driver.cuDeviceGet(n)) for n in range(_checked(driver.cuDeviceGetCount()))]
    names = [_checked(driver.cuDeviceGetName(128, one)).partition(b"\0")[0] for one in found]
    return [
        Adapter(
            name.decode(),
            False,
            functools.partial(CudaBackend, device),
            obstacle(_capability(device)),
        )
        for name, device in zip(names, found, strict=True)
    ]


def _attribute(device: Any, what: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{what}")
    return int(_checked(driver.cuDeviceGetAttribute(key, device)))


def _capability(device: Any) -> int:
    major, minor = (_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def obstacle(capability: int) -> str:
    """Why there can be no kernels for a card, if so."""
    try:
        known = _checked(nvrtc.nvrtcGetSupportedArchs())
    except RuntimeError as error:
        return f"CUDA's compiler cannot be loaded ({error}): pip install 'abut[cuda]'"
    if capability in known:
        return ""
    return (
        f"the CUDA device has compute capability {capability / 10}; "
        f"the installed NVRTC compiles for {', '.join(str(one / 10) for one in known)}"
    )


def target_of(multiprocessors: int, memory_bytes: int, capability: int) -> Target:
    features = {"long pointers", "carried tables", "graphs", "math library", "int64", "float64"}
    recent = {
        "fragments": capability >= 80,
        "fast TF32": capability in _DATA_CENTRE_CAPABILITIES,
        "overlap": capability >= 90,
    }
    return Target(
        "cuda",
        16,
        multiprocessors,
        features=frozenset(features.union(filter(recent.get, recent))),
        group_threads=256,
        group_bytes=48 << 10,
        bindings=128,
        binding_bytes=LARGEST_INDEX,
        block_bytes=memory_bytes,
        table_bytes=_TABLE_SIZES[-1],
    )


def variant_of(call: Call, overlaps: bool = False) -> _Variant:
    carried = tuple(isinstance(view.buffer, Table) for view in call.views)
    needed = sum(_room(view) for view in call.views if isinstance(view.buffer, Table))
    return (
        call.step.kernel,
        call.aligned,
        carried,
        overlaps,
        next(n for n in _TABLE_SIZES if n >= needed),
    )


def _room(view: Any) -> int:
    low, high = view.reach()
    return round_up(high - low, VECTOR_BYTES)


def machine_code(variant: _Variant, architecture: str) -> tuple[bytes, int]:
    """A kernel's code and the size of its groups. This needs no GPU."""
    renderer = CudaC(recent_trace(variant[0]), *variant[1:])
    source = renderer.render()

    compiler = f"nvrtc {nvrtc.nvrtcVersion()[1:]} {architecture} unmerged"
    cache.dump(source)
    return cache.compiled(
        source, compiler, lambda: _cubin(source, architecture)
    ), renderer.group_size


def _cubin(source: str, architecture: str) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"-arch={architecture}".encode(), b"--fmad=false"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC cannot compile a kernel: {log.decode(errors='replace')}")
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Launch(NamedTuple):
    shape: tuple[Any, ...]  # cuLaunchKernel's arguments before the stream
    parameters: int  # the address of the parameters' addresses
    slices: list[tuple[Table, slice, Any]]  # parts of tables, and the parameters that they fill
    owners: object


class _Launches(Holder):
    def __init__(self, launches: list[_Launch]) -> None:
        self.launches = launches


class _OpenLaunches(Holder):
    """To make a graph for each new shape would take longer than to launch without one."""

    def __init__(self, launches: list[_Launch], arguments: list[bytes]) -> None:
        self.launches, self.blank = launches, argument_table(arguments)
        self.arguments, self.groups = self.blank.copy(), list[int]()
        for launch, row in zip(launches, self.arguments, strict=False):
            ctypes.c_int64.from_address(launch.parameters).value = row.ctypes.data
        self.parts = [(x.shape[0], x.shape[4], x.parameters) for x in launches]

    def launch(self, stream: Any) -> None:
        for (kernel, size, parameters), groups in zip(self.parts, self.groups, strict=True):
            result = driver.cuLaunchKernel(
                kernel, groups, 1, 1, size, 1, 1, 0, stream, parameters, 0
            )
            if result[0]:
                _checked(result)


class CudaBackend(GpuBackend):
    def __init__(self, device: Any, name: str) -> None:
        self._architecture = f"sm_{_capability(device)}"
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        memory_bytes = _checked(driver.cuDeviceTotalMem(device))
        target = target_of(
            _attribute(device, "MULTIPROCESSOR_COUNT"), memory_bytes, _capability(device)
        )
        super().__init__(name, target, memory_bytes)
        with self._current():
            alone = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream, self._capturing = (
                _checked(driver.cuStreamCreate(alone)) for _ in range(2)
            )
            self._last_queue = int(self._stream)
            untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._graph_done = _checked(driver.cuEventCreate(untimed))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """For set-up, which must not disturb a graph that the caller is capturing."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(driver.cuCtxPushCurrent(self._context))
        mode = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
            driver.cuCtxPopCurrent()

    def _owned(self, handle: Any, nbytes: int, free: Any) -> DeviceBlock:
        def release(handle: Any) -> None:
            with self._current():
                free(handle)

        return DeviceBlock(handle, nbytes, release)

    def _create(self, nbytes: int) -> DeviceBlock:
        with self._current():
            return self._owned(int(_checked(driver.cuMemAlloc(nbytes))), nbytes, driver.cuMemFree)

    def _create_staging(self, nbytes: int, is_upload: bool) -> Staging:
        with self._current():
            address = int(_checked(driver.cuMemAllocHost(nbytes)))
        pinned = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        return Staging(self._owned(address, nbytes, driver.cuMemFreeHost), lambda: pinned)

    def _compile(self, variant: _Variant) -> tuple[Any, int]:
        code, group_size = machine_code(variant, self._architecture)
        with self._current():
            module = _checked(driver.cuModuleLoadData(code))
            return _checked(driver.cuModuleGetFunction(module, ENTRY.encode())), group_size

    def bank(self, block: DeviceBlock, offset: int) -> tuple[Span, int]:
        return ALL_MEMORY, block.handle + offset

    def bind(self, calls: Sequence[Call], table: Table | None, is_open: bool = False) -> Holder:
        """Calls that never change become one graph, whose handle a `DeviceBlock` holds."""
        overlaps = "overlap" in self.target.features and table is None and not is_open
        variants = [variant_of(call, overlaps) for call in calls]
        kernels = self.kernels(variants)
        launches = list(map(_launch, calls, kernels, (variant[-1] for variant in variants)))
        if is_open:
            arguments = [call.arguments([view.offset for view in call.views]) for call in calls]
            return _OpenLaunches(launches, arguments)
        if table is not None:
            return _Launches([_only_changing(launch, table) for launch in launches])
        early = [overlaps and call.step.may_overlap for call in calls]
        with self._current():
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            _checked(driver.cuStreamBeginCapture(self._capturing, mode))
            try:
                _capture(launches, early, self._capturing)
            finally:
                graph = _checked(driver.cuStreamEndCapture(self._capturing))
            replay = _checked(driver.cuGraphInstantiate(graph, 0))
            driver.cuGraphDestroy(graph)
            _checked(driver.cuGraphUpload(replay, self._stream))
        return self._owned(replay, 0, driver.cuGraphExecDestroy)

    def resize(self, commands: _OpenLaunches, sizing: Sizing) -> None:
        commands.arguments[:], commands.groups = sizing.arguments(commands.blank), sizing.groups

    def update(self, table: Table) -> None:
        """Each launch takes the content as it is then."""

    def _execute(
        self,
        before: Sequence[SpanCopy],
        commands: Any,
        after: Sequence[SpanCopy],
        stream: int | None,
    ) -> None:
        queue = self._stream if stream is None else stream
        if int(driver.cuCtxGetCurrent()[1]) != int(self._context):
            with self._current():
                self._execute(before, commands, after, stream)
        elif isinstance(commands, _Launches):
            _launch_all(commands.launches, queue)
        elif commands is None:
            _copy_all([*before, *after], queue)
        else:
            self._replay(before, commands, after, queue)

    def _replay(
        self, before: Sequence[SpanCopy], commands: Any, after: Sequence[SpanCopy], queue: Any
    ) -> None:
        if _checked(driver.cuStreamIsCapturing(queue)):
            raise DeviceError("a model is a CUDA graph already, and cannot be captured in another")
        # The graph before may be using the same arena, on another stream.
        if int(queue) != self._last_queue:
            _checked(driver.cuStreamWaitEvent(queue, self._graph_done, 0))
            self._last_queue = int(queue)
        _copy_all(before, queue)
        if isinstance(commands, _OpenLaunches):
            commands.launch(queue)
        else:
            _checked(driver.cuGraphLaunch(commands.handle, queue))
        _copy_all(after, queue)
        _checked(driver.cuEventRecord(self._graph_done, queue))

    def synchronize_all(self) -> None:
        """Waits for every stream of the device, other libraries' too."""
        with self._current():
            _checked(driver.cuCtxSynchronize())

    def _wait(self, stream: int | None) -> None:
        with self._current():
            _checked(driver.cuStreamSynchronize(self._stream if stream is None else stream))


def _launch(call: Call, kernel: tuple[Any, int], table_bytes: int) -> _Launch:
    tables, slices, used = np.zeros(table_bytes, np.uint8), [], 0
    offsets, addresses = [], []
    for view, span in zip(call.views, call.spans, strict=True):
        addresses.append(0 if span is None else span.block.handle + span.offset)
        offsets.append(view.offset)
        if isinstance(view.buffer, Table):
            low, high = view.reach()
            slices.append((view.buffer, slice(low, high), tables[used : used + high - low]))
            offsets[-1] += used - low
            used += _room(view)
    arguments, memories = np.frombuffer(call.arguments(offsets), np.uint8), np.array(addresses, "q")
    each_memory = range(memories.ctypes.data, memories.ctypes.data + memories.nbytes, 8)
    parameters = np.array([arguments.ctypes.data, *each_memory, tables.ctypes.data], "q")
    shape = (kernel[0], call.groups, 1, 1, kernel[1], 1, 1, 0)
    launch = _Launch(
        shape, parameters.ctypes.data, slices, (arguments, memories, tables, parameters)
    )
    _fill_tables(launch)
    return launch


def _only_changing(launch: _Launch, table: Table) -> _Launch:
    return launch._replace(slices=[one for one in launch.slices if one[0] is table])


def _fill_tables(launch: _Launch) -> None:
    for table, part, parameter in launch.slices:
        assert table.constant is not None
        parameter[:] = table.constant[part]


def _launch_all(launches: Sequence[_Launch], stream: Any) -> None:
    for launch in launches:
        _fill_tables(launch)
        _checked(driver.cuLaunchKernel(*launch.shape, stream, launch.parameters, 0))


def _capture(launches: Sequence[_Launch], overlaps: Sequence[bool], stream: Any) -> None:
    """A launch that overlaps is a programmatic dependent one: it may start early."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.hStream, config.attrs = stream, [attribute]
    for launch, is_early in zip(launches, overlaps, strict=True):
        config.numAttrs = int(is_early)
        kernel, config.gridDimX, _, _, config.blockDimX, *_ = launch.shape
        _checked(driver.cuLaunchKernelEx(config, kernel, launch.parameters, 0))


def _copy_all(copies: Sequence[SpanCopy], stream: Any) -> None:
    for source, target in copies:
        start = source.block.handle
        start = start.ctypes.data if isinstance(start, np.ndarray) else start + source.offset
        end = target.block.handle + target.offset
        _checked(driver.cuMemcpyAsync(end, start, source.nbytes, stream))
