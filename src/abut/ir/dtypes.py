"""Element types, as NumPy and as PyTorch name them."""

from __future__ import annotations

import functools
import sys
from typing import Any, TypeAlias

import numpy as np

from abut.ir.errors import DTypeError
from abut.ir.forks import imported

DType: TypeAlias = np.dtype[Any]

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


def numpy_dtype(dtype: Any) -> DType:
    """From PyTorch's type, or anything that `np.dtype` takes."""
    if isinstance(dtype, np.dtype):
        return dtype
    torch = loaded_torch()
    if torch is not None and isinstance(dtype, torch.dtype):
        if dtype not in tensor_types():
            raise ForeignTypeError(f"{dtype} has no counterpart in NumPy")
        dtype = tensor_types()[dtype]
    if isinstance(dtype, str) and dtype == _BFLOAT16:
        dtype = imported("ml_dtypes").bfloat16
    found: DType = np.dtype(dtype)
    return found


def without_metadata(dtype: DType) -> DType:
    """Of a number. Types that differ only in their metadata are equal, and so share any key."""
    return numpy_dtype(dtype.name)


@functools.lru_cache
def torch_dtype(dtype: DType) -> Any:
    if not dtype.isnative or dtype.name not in tensor_types().values():
        raise ForeignTypeError(f"{dtype} has no counterpart in PyTorch")
    return getattr(loaded_torch(), dtype.name)


@functools.cache
def tensor_types() -> dict[Any, str]:
    """The name of each type of PyTorch's that NumPy has too."""
    names = [_BFLOAT16, *(np.dtype(code).name for code in _SHARED_TYPES)]
    return {getattr(loaded_torch(), name): name for name in names}
