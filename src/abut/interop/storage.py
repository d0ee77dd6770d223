"""Tensors and arrays on each other's memory, without what PyTorch's own conversions give up.

A storage that has been through `from_numpy` or `numpy` can no longer be resized.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from abut.interop.host import as_tensor, byte_strides
from abut.interop.reader import STORAGE
from abut.ir.dtypes import loaded_torch, numpy_dtype
from abut.ir.spec import Array

# Words of a TensorImpl, and of a StorageImpl. None of this is public, so it is checked first.
_BYTES, _FLAGS, _ALLOCATOR, _RESIZABLE = 6, 7, 9, 0x100
_MEMORY = (ctypes.c_int64 * (1 << 59)).from_address(0)


def as_result(array: Array) -> Any:
    """A tensor that takes over a new array. Resizing it moves it to PyTorch's own memory."""
    tensor = as_tensor(array)
    if not (allocator := _allocator()):
        return tensor.clone()
    storage = _MEMORY[(tensor._cdata >> 3) + STORAGE] >> 3
    _MEMORY[storage + _ALLOCATOR] = allocator
    _MEMORY[storage + _FLAGS] |= _RESIZABLE
    return tensor


@functools.cache
def _allocator() -> int:
    """The address of PyTorch's, or 0 if a storage's fields are not where they are expected."""
    torch, found = loaded_torch(), []
    for tensor in (torch.empty(77, dtype=torch.uint8, device="cpu"), as_tensor(np.empty(77, "u1"))):
        storage = tensor.untyped_storage()._cdata
        if _MEMORY[(tensor._cdata >> 3) + STORAGE] != storage:
            return 0
        words = _MEMORY[storage >> 3 : (storage >> 3) + _ALLOCATOR + 1]
        found.append((words[_BYTES], words[_FLAGS] & 0xFFFF, words[_ALLOCATOR]))
    own, foreign = found
    return int(own[2]) if own[:2] == (77, _RESIZABLE) and foreign == (77, 0, 0) else 0


class _Borrowed:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor  # keeps the memory alive
        self.__array_interface__ = {
            "shape": tuple(tensor.shape),
            "strides": byte_strides(tensor),
            "typestr": f"|V{tensor.itemsize}",
            "data": (tensor.data_ptr(), False),
        }


def borrowed(tensor: Any) -> Array:
    """A plain CPU tensor's memory, for the length of one call."""
    dtype = numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    if not tensor.data_ptr():
        raise RuntimeError(f"a tensor of shape {tuple(tensor.shape)} has no memory")
    return np.asarray(_Borrowed(tensor.detach().resolve_conj().resolve_neg())).view(dtype)
