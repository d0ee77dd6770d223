"""NumPy arrays, PyTorch tensors and DLPack arrays in host memory, seen as one another."""

from __future__ import annotations

from typing import Any

import numpy as np

from abut.ir.dtypes import loaded_torch, numpy_dtype, tensor_types, torch_dtype
from abut.ir.spec import Array, Shape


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
        and tensor.dtype in tensor_types()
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
