"""NumPy arrays, PyTorch tensors and DLPack arrays in host memory, seen as one another."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from abut.core.errors import DTypeError
from abut.core.spec import Array, DType, Shape

# The types that PyTorch converts to and from NumPy itself, and the one that it does not.
_SHARED_TYPES = "?BHIQbhiqefdFD"
_BFLOAT16 = "bfloat16"


class ForeignTypeError(DTypeError):
    """An element type that only one of NumPy and PyTorch has."""


def is_real(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and dtype.name == _BFLOAT16)


def is_number(dtype: DType) -> bool:
    return dtype.kind in "biuc" or is_real(dtype)


def loaded_torch() -> Any:
    """PyTorch if the program has imported it, and otherwise None: no tensor can exist then."""
    return sys.modules.get("torch")


def is_tensor(value: object) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor)


def is_plain_tensor(tensor: Any, device: str = "cpu") -> bool:
    """Whether a tensor is no more than its elements in memory, so that other code may stand in."""
    torch = loaded_torch()
    return (
        type(tensor) is torch.Tensor
        and (tensor.is_cpu if device == "cpu" else tensor.is_cuda)
        and tensor.layout is torch.strided
        and tensor.dtype in _tensor_types()
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
        and not is_torch_recording()
    )


def is_torch_recording() -> bool:
    """Whether PyTorch must see each operation: to trace, transform or differentiate it forwards."""
    torch = loaded_torch()
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def mark_written(tensor: Any) -> None:
    """Autograd relies on the version to notice that a tensor it saved has been overwritten."""
    loaded_torch().autograd.graph.increment_version(tensor)


def byte_strides(array: Any) -> Shape:
    """Of an array or a tensor. A sparse tensor counts as having none."""
    if not is_tensor(array):
        return tuple(array.strides)
    if array.layout is not loaded_torch().strided:
        return (0,) * int(array.ndim)
    return tuple(stride * array.itemsize for stride in array.stride())


def as_numpy(value: Any) -> Array:
    """The same memory for an array, a CPU tensor or a DLPack array; else what NumPy makes of it."""
    if isinstance(value, np.ndarray):
        return value
    if is_tensor(value):
        tensor = value.detach().resolve_conj().resolve_neg()
        if tensor.dtype is loaded_torch().bfloat16:
            value = tensor.view(loaded_torch().int16).numpy().view(numpy_dtype(tensor.dtype))
            return np.asarray(value)
        return np.asarray(tensor.numpy())
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asanyarray(value)


def as_tensor(array: Array) -> Any:
    torch = loaded_torch()
    dtype = torch_dtype(array.dtype)
    if dtype is torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array)


def like(result: Array, example: object) -> Any:
    """`result` as a tensor on the same memory if `example` is a tensor, and otherwise as it is."""
    return as_tensor(result) if is_tensor(example) else result


def numpy_dtype(dtype: Any) -> DType:
    """From PyTorch's type, or anything that `np.dtype` takes."""
    if isinstance(dtype, np.dtype):
        return dtype
    torch = loaded_torch()
    if torch is not None and isinstance(dtype, torch.dtype):
        if dtype not in _tensor_types():
            raise ForeignTypeError(f"{dtype} has no counterpart in NumPy")
        dtype = _tensor_types()[dtype]
    if isinstance(dtype, str) and dtype == _BFLOAT16:
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    found: DType = np.dtype(dtype)
    return found


@functools.lru_cache
def torch_dtype(dtype: DType) -> Any:
    if not dtype.isnative or dtype.name not in _tensor_types().values():
        raise ForeignTypeError(f"{dtype} has no counterpart in PyTorch")
    return getattr(loaded_torch(), dtype.name)


@functools.cache
def _tensor_types() -> dict[Any, str]:
    """The name of each type of PyTorch's that NumPy has too."""
    names = [_BFLOAT16, *(np.dtype(code).name for code in _SHARED_TYPES)]
    return {getattr(loaded_torch(), name): name for name in names}
