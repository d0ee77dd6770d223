"""Tensors on the host or on a CUDA device, as ONNX Runtime hands them around."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from abut.backends import registry
from abut.backends.gpu.memory import ADDRESS_SPACE
from abut.interop.device import DeviceArray, Library, own_library
from abut.interop.host import as_numpy, is_tensor
from abut.interop.libraries import library_of
from abut.ir.dtypes import DType, numpy_dtype
from abut.ir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from abut.ir.spec import Array
from abut.ir.view import dense_strides
from abut.joins.devices import to_device
from abut.joins.reserve import write
from abut.operators.limits import check_shape


class OrtValue:
    """`array` is a NumPy array or a `DeviceArray`, or whatever else a model gives."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """On the host it shares the array's memory."""
        return OrtValue(moved(numpy_obj, device_name(device_type, device_id)))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        shape, dtype = tuple(shape), dtype_of(element_type)
        check_shape(shape, dtype.itemsize)
        if (name := device_name(device_type, device_id)) == "cpu":
            return OrtValue(np.empty(shape, dtype))
        return OrtValue(_library(name).empty(shape, dtype, dense_strides(shape, dtype.itemsize)))

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        """It shares the memory of a host array, or of PyTorch's or CuPy's on CUDA."""
        if (library := library_of(data)) is None:
            return OrtValue(as_numpy(data))
        array = library.adopt(data.detach() if is_tensor(data) else data)
        array.library = own_library(library.backend)
        return OrtValue(array)

    def numpy(self) -> Any:
        return moved(self.array, "cpu")

    def update_inplace(self, data: Any) -> None:
        fill(self.array, data.array if isinstance(data, OrtValue) else data)

    def data_ptr(self) -> int:
        if type(self.array) is DeviceArray:
            return int(self.array.block.handle + self.array.offset)
        return int(self.array.ctypes.data)

    def device_name(self) -> str:
        return location(self.array).partition(":")[0]

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def element_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self.array.dtype))

    def data_type(self) -> str:
        return f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"

    def tensor_size_in_bytes(self) -> int:
        return int(self.array.nbytes)

    def has_value(self) -> bool:
        return self.array is not None

    def is_tensor(self) -> bool:
        return isinstance(self.array, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.array, list)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._on_host().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._on_host().__dlpack_device__()

    def _on_host(self) -> Any:
        if type(self.array) is DeviceArray:
            raise BufferError("abut exports no CUDA value by DLPack; bind your own tensor instead")
        return self.array


def device_name(device_type: str, device_id: int | None) -> str:
    if device_type not in ("cpu", "cuda"):
        raise DeviceError(f"device_type is {device_type!r}; expected 'cpu' or 'cuda'")
    return "cpu" if device_type == "cpu" else registry.choose(f"cuda:{device_id or 0}")[0].name


def dtype_of(element_type: Any) -> DType:
    """From NumPy's type, or from ONNX's number for it."""
    is_number = isinstance(element_type, int)
    return numpy_dtype(
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_number else element_type
    )


def at_address(address: int, shape: Sequence[int], dtype: DType, device: str) -> Any:
    """An array on memory that the caller keeps alive."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 0 or dtype.hasobject or (not address and all(shape)):
        raise ArgumentError(f"a buffer of {dtype} with shape {shape} cannot lie at {address:#x}")
    if device != "cpu":
        strides = dense_strides(shape, dtype.itemsize)
        return DeviceArray(_library(device), None, (ADDRESS_SPACE, address), shape, strides, dtype)
    if not all(shape):
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def location(array: Any) -> str:
    return array.device if type(array) is DeviceArray else "cpu"


def moved(array: Any, device: str) -> Any:
    """The array itself, if it is there already."""
    if location(array) == device:
        return array
    return array.numpy() if device == "cpu" else to_device(array, device)


def fill(target: Any, source: Any) -> None:
    if source.dtype != target.dtype:
        raise DTypeError(f"the values have dtype {source.dtype}; expected {target.dtype}")
    if source.shape != target.shape:
        raise ShapeError(f"the values have shape {source.shape}; expected {target.shape}")
    write(target, moved(source, location(target)))
    wait_for(location(target))


def wait_for(device: str) -> None:
    """For all work on it, since a bare address does not say which stream has last used it."""
    if device.startswith("cuda"):
        backend: Any = registry.open_gpu(device)
        backend.synchronize_all()


def _library(device: str) -> Library:
    return own_library(registry.open_gpu(device))
