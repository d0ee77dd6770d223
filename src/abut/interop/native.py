"""Makes the routines that read arrays natively into functions that Python can call."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from abut.interop import reader
from abut.interop.measure import measure
from abut.interop.walk import walk
from abut.ir.dtypes import loaded_torch
from abut.ir.spec import Array
from abut.ir.step import Kernel

Walk: TypeAlias = Callable[[tuple[Any, ...], Any, Array, int, bool], bytes | None]
Measure: TypeAlias = Callable[..., Any]


class Readers(NamedTuple):
    walk: Walk
    measure: Measure
    guest: Any = None  # the threads of the arrays' own library


_HEAD_BYTES = object.__basicsize__  # of every Python object
_EMPTY = np.empty  # held here, since a routine has only its address
_TENSOR_IMPL_WORDS = 23  # TensorImpl has at least as many
_IS_WINDOWS = sys.platform == "win32"
# In the order of a `Context`: c10::TensorImpl::requires_grad, and then the stable C interface.
_TORCH_FUNCTIONS = (
    "?requires_grad@TensorImpl@c10@@QEBA_NXZ"
    if _IS_WINDOWS
    else "_ZNK3c1010TensorImpl13requires_gradEv",
    "aoti_torch_get_data_ptr",
    "aoti_torch_dtype_element_size",
)


@functools.cache
def load_walk(array_type: type, device: str = "cpu") -> Walk | None:
    """Compiles the walk for arrays or for tensors. None where it could not read them."""
    return _load(walk(_HEAD_BYTES, array_type is not np.ndarray), array_type, device)


def load_measure(array_type: type) -> Measure | None:
    return _load(measure(_HEAD_BYTES, array_type is not np.ndarray), array_type, "cpu")


def load_guest(array_type: type) -> Any:
    """PyTorch's threads, where it lends them."""
    if array_type is np.ndarray or not (address := _torch_function("torch_parallel_for")):
        return None
    from abut.backends.cpu.guest import GuestPool

    return GuestPool(address)


def _load(routine: Kernel, array_type: type, device: str) -> Callable[..., Any] | None:
    torch_context = () if array_type is np.ndarray else _torch_context(device)
    if not (_has_usual_objects() and all(torch_context)):
        return None
    from abut.backends.cpu.builtin import builtin

    basics = (id(None), id(True), id(array_type), tuple.__basicsize__, id(_EMPTY))
    return builtin(routine, reader.ReadContext(*basics, *torch_context))


def _words(address: int, first: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address + 8 * first))


def _has_usual_objects() -> bool:
    """Whether tuples, arrays and their types have their fields where the routines read them."""
    if sys.implementation.name != "cpython" or sys.maxsize != (1 << 63) - 1:
        return False
    dtype = np.dtype(np.int16, metadata={})
    array = np.empty((3, 5), dtype).T
    pair = (array, dtype)
    kind, data, rank, shape, strides, _, descriptor = _words(id(array) + _HEAD_BYTES, -1, 7)
    _, code, _, itemsize, _, metadata = _words(id(dtype) + _HEAD_BYTES, 0, 6)
    return (
        _words(id(pair) + tuple.__basicsize__, 0, 2) == [id(array), id(dtype)]
        and (kind, data, descriptor) == (id(np.ndarray), array.ctypes.data, id(array.dtype))
        and (rank & 0xFFFF_FFFF, code >> 32, code >> 16 & 0xFF) == (2, dtype.num, ord("="))
        and (itemsize, bool(metadata)) == (2, True)
        and _words(shape, 0, 2) + _words(strides, 0, 2) == [*array.shape, *array.strides]
    )


def _torch_context(device: str) -> tuple[int, ...]:
    """The rest of a `Context`. None of it is public, and a zero stands for what is missing."""
    try:
        return (*_dispatch_keys(device), *map(_torch_function, _TORCH_FUNCTIONS))
    except (AttributeError, OSError, RuntimeError, TypeError):
        return (0,)


def _torch_function(name: str) -> int:
    """Its address, or 0."""
    # Elsewhere a library's handle also reaches those that it needs.
    files = ("c10.dll", "torch_cpu.dll") if _IS_WINDOWS else (loaded_torch()._C.__file__,)
    functions = (getattr(ctypes.CDLL(file), name, 0) for file in files)
    return max(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _dispatch_keys(device: str) -> tuple[int, int]:
    """Where a TensorImpl has its dispatch keys, and those that no plain tensor has; or zeros.

    They tell at once whether a tensor is sparse, on another device, or lazily negated or
    conjugated, where one such question through Python costs half of what `torch.stack` spends on a
    tensor. Their place is not public, so it is found here, from tensors whose keys are known.
    """
    torch = loaded_torch()
    with torch.inference_mode(False):
        plain = torch.zeros(1, dtype=torch.complex64, device="cpu")
        samples = [plain, plain.conj(), plain.conj().imag]
        usual = torch._C._dispatch_keys(torch.empty(0, device=device)).raw_repr()
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    pointers = [ctypes.c_int64.from_address(id(one) + _HEAD_BYTES).value for one in samples]
    if pointers == [sample._cdata for sample in samples] and len(set(keys)) == len(keys):
        contents = [(ctypes.c_int64 * _TENSOR_IMPL_WORDS).from_address(one) for one in pointers]
        for word in range(_TENSOR_IMPL_WORDS):
            if [content[word] for content in contents] == keys and _has_usual_fields(word):
                return word * 8, ~usual
    return 0, 0


def _has_usual_fields(keys_word: int) -> bool:
    """Whether the fields that the walk reads lie where it expects them, before the keys."""
    torch = loaded_torch()
    low = torch.empty_strided((2, 3, 5), (1, 70, 11), dtype=torch.float64, device="cpu")
    high = torch.empty_strided((2,) * 6, (3, 4, 5, 6, 7, 8), dtype=torch.int16, device="cpu")
    low_keys, high_keys = (tensor._cdata + 8 * keys_word for tensor in (low, high))
    # The types are 7 and 2 in PyTorch's stable numbering. The device is the CPU, index -1.
    types = [_words(keys, reader.TENSOR_TYPE, 1)[0] & 0xFFFF_FFFF for keys in (low_keys, high_keys)]
    return (
        types == [0xFF00_0007, 0xFF00_0002]
        and _words(low_keys, reader.RANK, 4) == [3, 2, 3, 5]
        and _words(low_keys, reader.STRIDES, 3) == [1, 70, 11]
        and _words(high_keys, reader.RANK, 1) == [reader.INLINE_RANK + 1]
        and _words(_words(high_keys, reader.SIZES, 1)[0], 0, 12) == [*high.shape, *high.stride()]
    )
