"""Other libraries' arrays on a GPU: PyTorch's and CuPy's on CUDA, and pyopencl's."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from abut.backends import registry
from abut.backends.gpu.memory import ADDRESS_SPACE, DeviceBlock
from abut.interop.device import DeviceArray, Library
from abut.interop.host import as_bare, byte_strides, is_tensor
from abut.ir.dtypes import DType, numpy_dtype, torch_dtype
from abut.ir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from abut.ir.spec import Shape


def is_on_device(array: Any) -> bool:
    if is_tensor(array):
        return bool(array.is_cuda)
    return type(array) is DeviceArray or _is_cupy(array) or is_pyopencl(array)


def as_array(value: Any, name: str) -> Any:
    """A tensor or an array on a device as it is, and anything else as a plain NumPy array."""
    is_ready = type(value) is np.ndarray or is_tensor(value) or is_on_device(value)
    return value if is_ready else as_bare(value, name)


def library_of(array: Any) -> Library | None:
    """None for an array on the host. Raises if abut cannot reach the array's device."""
    if type(array) is DeviceArray:
        return array.library
    if is_tensor(array):
        return _on_cuda(Torch, array.get_device()) if array.is_cuda else None
    if _is_cupy(array):
        return _on_cuda(CuPy, array.device.id)
    return _on_queue(array.queue) if is_pyopencl(array) else None


def _is_cupy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_pyopencl(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("pyopencl.array"), "Array", ()))


class _OnCuda(Library):
    def __init__(self, ordinal: int) -> None:
        (device,) = registry.choose(f"cuda:{ordinal}")
        super().__init__(registry.open_gpu(device.name))
        self.ordinal = ordinal


@functools.cache
def _on_cuda(kind: type[_OnCuda], ordinal: int) -> Library:
    return kind(ordinal)


class Torch(_OnCuda):
    def __str__(self) -> str:
        return f"a tensor on {self.backend.name}"

    def adopt(self, array: Any) -> DeviceArray:
        if type(array) is DeviceArray:
            return array
        tensor = array.resolve_conj().resolve_neg()
        start, shape = self.start(tensor), tuple(tensor.shape)
        if tensor.numel() and not start[1]:
            raise DeviceError(f"a tensor of shape {shape} has no memory")
        dtype = numpy_dtype(tensor.dtype)
        return DeviceArray(self, tensor, start, shape, byte_strides(tensor), dtype)

    def start(self, array: Any) -> tuple[DeviceBlock, int]:
        if type(array) is DeviceArray:
            return super().start(array)
        return ADDRESS_SPACE, array.data_ptr()

    def header(self, array: Any) -> Hashable:
        if (
            type(array) is DeviceArray
            or array.layout is not sys.modules["torch"].strided
            or array.is_nested
        ):
            return None
        address, flags = array.data_ptr(), (array.is_neg(), array.is_conj())
        return (
            array.device,
            array.shape,
            array.stride(),
            array.dtype,
            address and 1 + address % 4,
            flags,
        )

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> Any:
        return _tensor_maker(shape, dtype, strides, self.ordinal)()

    def empty_like(self, array: Any) -> Any:
        return sys.modules["torch"].empty_like(array)

    def stream(self) -> int:
        torch = sys.modules["torch"]
        try:
            return int(torch._C._cuda_getCurrentRawStream(self.ordinal))
        except (AttributeError, TypeError):  # the public way takes several microseconds
            return int(torch.cuda.current_stream(self.ordinal).cuda_stream)


@functools.lru_cache(256)
def _tensor_maker(shape: Shape, dtype: DType, strides: Shape, ordinal: int) -> Callable[[], Any]:
    torch, steps = sys.modules["torch"], tuple(stride // dtype.itemsize for stride in strides)
    options = {"dtype": torch_dtype(dtype), "device": torch.device("cuda", ordinal)}
    return functools.partial(torch.empty_strided, shape, steps, **options)


class CuPy(_OnCuda):
    def __str__(self) -> str:
        return f"a CuPy array on {self.backend.name}"

    def adopt(self, array: Any) -> DeviceArray:
        return _adopted(self, array)

    def start(self, array: Any) -> tuple[DeviceBlock, int]:
        if type(array) is DeviceArray:
            return super().start(array)
        return ADDRESS_SPACE, array.data.ptr

    def header(self, array: Any) -> Hashable:
        if type(array) is DeviceArray:
            return None
        return array.device.id, array.shape, array.strides, array.dtype, array.data.ptr % 16

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.ordinal):
            memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
            return cupy.ndarray(shape, dtype, memory, strides)

    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.ordinal).ptr)


class PyOpenCl(Library):
    """Work goes into the queue of a join's first input."""

    def __init__(self, queue: Any) -> None:
        from abut.backends.gpu.opencl import OpenClBackend

        super().__init__(OpenClBackend("opencl", queue))
        self.queue = queue

    def __str__(self) -> str:
        return f"a pyopencl array in {self.queue.context}"

    def owns(self, array: Any) -> bool:
        return is_pyopencl(array) and array.context == self.queue.context

    def adopt(self, array: Any) -> DeviceArray:
        return _adopted(self, array)

    def start(self, array: Any) -> tuple[DeviceBlock, int]:
        buffer = array.base_data
        if array.size and not isinstance(buffer, sys.modules["pyopencl"].MemoryObjectHolder):
            raise DeviceError(f"a pyopencl array lies in {buffer!r}; expected a buffer")
        # A block that lasts only for one join also keeps its launches for no longer.
        return DeviceBlock(buffer, buffer.size if array.size else 0), array.offset

    def empty(self, shape: Shape, dtype: DType, strides: Shape) -> Any:
        return sys.modules["pyopencl.array"].Array(self.queue, shape, dtype, strides=strides)

    def header(self, array: Any) -> Hashable:
        return None

    def before_use(self, arrays: Sequence[Any]) -> None:
        if events := [event for array in arrays for event in array.events]:
            sys.modules["pyopencl"].enqueue_barrier(self.queue, events)

    def after_writing(self, arrays: Sequence[Any]) -> None:
        event = sys.modules["pyopencl"].enqueue_marker(self.queue)
        for array in arrays:
            array.add_event(event)


@functools.lru_cache(8)
def _on_queue(queue: Any) -> Library:
    unordered = sys.modules["pyopencl"].command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    if queue is None or queue.properties & unordered:
        raise DeviceError("a pyopencl array needs a queue, and one that keeps its order")
    return PyOpenCl(queue)


def _adopted(library: Library, array: Any) -> DeviceArray:
    start = library.start(array)
    if math.gcd(start[1], *array.strides) % array.dtype.alignment:
        raise DeviceError(f"an array of {array.dtype} has elements at unaligned addresses")
    return DeviceArray(library, array, start, array.shape, array.strides, array.dtype)


def check_owned(library: Library, named: dict[str, Any], first: str) -> None:
    """Raises unless each array has the kind and the device of the one called `first`."""
    for name, array in named.items():
        if isinstance(library, PyOpenCl) and library.owns(array):
            continue
        if (other := library_of(array)) is not library:
            found = f"a {type(array).__name__} on the host" if other is None else other
            raise DeviceError(f"{name} is {found}; expected {library}, as {first} is")


def check_writable(out: Any, name: str = "out") -> None:
    """Raises unless it is an array, each of whose elements can take a value of its own."""
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ArgumentError(f"{name} is read-only; expected a writable array")
    elif is_tensor(out):
        if out.is_contiguous():
            return
    elif not is_on_device(out):
        raise DTypeError(f"{name} is a {type(out).__name__}; expected an array or a tensor")
    strides = byte_strides(out)
    if 0 in strides and 0 not in out.shape:
        axes = zip(out.shape, strides, strict=True)
        if any(extent > 1 and not stride for extent, stride in axes):
            raise ShapeError(f"{name} has strides {strides}; expected no broadcast axis")
