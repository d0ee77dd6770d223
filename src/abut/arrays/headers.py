"""The shapes, strides and element types of a join's inputs, as tables with a row for each."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from abut.arrays.host import loaded_torch, numpy_dtype
from abut.core.spec import Array, DType
from abut.kernels.moves import walk

# walk(parts, whole, table, rank, attribute): see `abut.kernels.moves.walk`.
Walk: TypeAlias = Callable[[tuple[Any, ...], Any, Array, int, str | None], bytes | None]

_HEAD_BYTES = object.__basicsize__  # of every Python object
_METH_FASTCALL = 0x80
_DLPACK_MAJOR_VERSION = 1
_TENSOR_IMPL_WORDS = 22  # TensorImpl has at least as many on every platform


class Headers(NamedTuple):
    shapes: Array
    strides: Array  # in bytes
    dtypes: list[DType]  # each one once
    types: Array  # for each input, an index into `dtypes`

    @staticmethod
    def of(shapes: Array, strides: Array, dtypes: Sequence[Any]) -> Headers:
        numbers = {dtype: number for number, dtype in enumerate(dict.fromkeys(dtypes))}
        types = np.array([numbers[dtype] for dtype in dtypes])
        return Headers(shapes, strides, list(map(numpy_dtype, numbers)), types)

    @staticmethod
    def of_walk(found: bytes, parts: Sequence[Any], whole: Any) -> Headers:
        start = 1 if whole is None else 1 + walk.RECORD_WORDS + 2 * whole.ndim
        rank = parts[0].ndim
        records = np.frombuffer(found, np.int64)[start:].reshape(-1, walk.RECORD_WORDS + 2 * rank)
        # With each column contiguous, since NumPy is slow along rows of a few elements.
        columns = records.T.repeat(records[:, walk.COUNT], axis=1)
        firsts, types = [0], np.zeros(len(parts), np.int64)
        if np.count_nonzero(records[:, walk.TYPE] != records[0, walk.TYPE]):
            _, indices, types = np.unique(columns[walk.TYPE], True, True)
            firsts = indices.tolist()
        geometry = columns[walk.RECORD_WORDS :].T
        dtypes = [numpy_dtype(parts[index].dtype) for index in firsts]
        return Headers(geometry[:, :rank], geometry[:, rank:], dtypes, types)


def overlaps(found: bytes) -> bool:
    """Whether the walk saw a part that may share memory with the whole."""
    return any(found[:8])


def address_of(array: Array) -> int:
    """`array.ctypes.data`, in a tenth of the time."""
    return ctypes.c_int64.from_address(id(array) + _HEAD_BYTES).value


@functools.cache
def load_walk(array_type: type) -> Walk | None:
    """Compiles the walk for arrays or for tensors. None for a PyTorch that it cannot read."""
    from abut.backends.cpu import compiler

    tensors = array_type is not np.ndarray
    particulars = _tensor_particulars() if tensors else ()
    if particulars is None:
        return None
    context = np.array(walk.Context(id(None), id(False), id(array_type), *particulars), np.int64)
    address = compiler.load(walk.walk(_HEAD_BYTES, tensors)).address
    definition = _MethodDefinition(b"walk", address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # the function only borrows it
    create = _python_api("PyCFunction_NewEx", ctypes.py_object, *_NEW_FUNCTION_ARGUMENTS)
    function: Walk = create(ctypes.addressof(definition), context.tobytes(), None)
    return function


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


_NEW_FUNCTION_ARGUMENTS = (ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def _python_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def _tensor_particulars() -> tuple[int, int, int] | None:
    """The tensor fields of a walk's context, or None if this PyTorch is not as expected.

    DLPack drops the bits that mark a lazily negated or conjugated tensor, and asking each tensor
    costs half of what `torch.stack` spends on it. So the walk reads the dispatch keys, which hold
    those bits. Where they lie is not public: it is found here, from tensors whose keys are known.
    """
    torch = loaded_torch()
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return None
    unwrap = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = unwrap(capsule, b"dlpack_exchange_api")
    # DLPackExchangeAPI: the version, an older table, three other functions, and then this one.
    export = (ctypes.c_int64 * 6).from_address(api)[5]
    if ctypes.c_uint32.from_address(api).value != _DLPACK_MAJOR_VERSION or not export:
        return None

    with torch.inference_mode(False):
        plain = torch.zeros(1, dtype=torch.complex64, device="cpu")
        samples = [plain, plain.conj(), plain.conj().imag]
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    pointers = [ctypes.c_int64.from_address(id(one) + _HEAD_BYTES).value for one in samples]
    if pointers != [sample._cdata for sample in samples] or len(set(keys)) < len(keys):
        return None
    contents = [(ctypes.c_int64 * _TENSOR_IMPL_WORDS).from_address(one) for one in pointers]
    for word in range(_TENSOR_IMPL_WORDS):
        if [content[word] for content in contents] == keys:
            return export, word * 8, ~keys[0]
    return None
