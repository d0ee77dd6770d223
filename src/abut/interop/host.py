"""NumPy arrays, PyTorch tensors and DLPack arrays in host memory, seen as one another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from abut.ir.dtypes import loaded_torch, numpy_dtype, tensor_types, torch_dtype
from abut.ir.errors import DTypeError
from abut.ir.spec import Array, Shape

_NUMPYS_HANDLER = np.ndarray.__array_function__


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


def are_plain_tensors(tensors: Iterable[Any], out: Any) -> bool:
    return all(map(is_plain_tensor, tensors)) and (out is None or is_plain_tensor(out))


def is_torch_compiling() -> bool:
    """Whether `torch.compile` is tracing this code. It would free what only native code uses."""
    torch = loaded_torch()
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_traced(arrays: Any) -> bool:
    """Whether a join of these has to be PyTorch's own call, for whatever is watching to see.

    They may be FX's stand-ins, for tensors or for the whole list.
    """
    if (torch := loaded_torch()) is None:
        return False
    items = arrays if isinstance(arrays, (list, tuple)) and arrays else (arrays,)
    if torch.compiler.is_dynamo_compiling():
        return isinstance(items[0], torch.Tensor)
    if not hasattr(type(items[0]), "__torch_function__"):
        return False
    return bool(torch.overrides.has_torch_function(items)) or is_torch_recording()


def is_torch_recording() -> bool:
    """Whether PyTorch must see each operation: to trace, transform or differentiate it forwards.

    Only private names tell. Where one has gone, the answer that is always safe is yes.
    """
    torch = loaded_torch()
    try:
        internals = torch._C
        return bool(
            internals._is_tracing()
            or internals._are_functorch_transforms_active()
            or internals._len_torch_dispatch_stack()
            or internals._is_torch_function_mode_enabled()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except (AttributeError, TypeError):
        return True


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
    return np.from_dlpack(value) if is_only_dlpack(value) else np.asanyarray(value)


def overrides_numpy(value: Any) -> bool:
    """Whether NumPy's functions hand it to its own library, as they do Dask's arrays and pint's."""
    handler = getattr(type(value), "__array_function__", _NUMPYS_HANDLER)
    return handler is not _NUMPYS_HANDLER


def is_only_dlpack(value: Any) -> bool:
    """Whether it lacks NumPy's own way to convert it, which knows more types."""
    return hasattr(value, "__dlpack__") and not hasattr(value, "__array__")


def as_bare(value: Any, name: str) -> Array:
    """A plain NumPy array. Refuses what would lose its meaning as one, such as units or a mask."""
    # NumPy's own joins give a subclass's type to their result if it has priority.
    is_kept = isinstance(value, np.ndarray) and value.__array_priority__ > 0
    if is_kept or overrides_numpy(value):
        raise DTypeError(
            f"{name} is a {type(value).__name__}, of which only the bare values would be kept; "
            "expected a plain array, such as numpy.asarray makes"
        )
    array = np.asarray(as_numpy(value) if is_tensor(value) or is_only_dlpack(value) else value)
    declared = getattr(value, "dtype", None)
    if array.dtype.kind == "f" and getattr(declared, "kind", None) in ("i", "u"):
        raise DTypeError(
            f"{name} holds {declared}, which NumPy would round to {array.dtype}; "
            "expected no missing values"
        )
    return array


def as_tensor(array: Array) -> Any:
    torch = loaded_torch()
    if (dtype := torch_dtype(array.dtype)) is torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array)


def like(result: Array, example: object) -> Any:
    """`result` as a tensor on the same memory if `example` is a tensor, and otherwise as it is."""
    return as_tensor(result) if is_tensor(example) else result
