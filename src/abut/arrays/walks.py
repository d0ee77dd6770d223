"""Makes the native walk of `abut.kernels.moves.walk` a function that Python can call."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from abut.arrays.host import loaded_torch
from abut.core.spec import Array
from abut.kernels.moves.walk import Context, walk

Walk: TypeAlias = Callable[[tuple[Any, ...], Any, Array, int, bool], bytes | None]

_HEAD_BYTES = object.__basicsize__  # of every Python object
_METH_FASTCALL = 0x80
_DLPACK_MAJOR_VERSION = 1
_TENSOR_IMPL_WORDS = 22  # TensorImpl has at least as many
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"  # c10::TensorImpl::requires_grad() const


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def first_field(instance: object) -> int:
    """For an array this is `array.ctypes.data`, in a fifth of the time."""
    return ctypes.c_int64.from_address(id(instance) + _HEAD_BYTES).value


@functools.cache
def load_walk(array_type: type) -> Walk | None:
    """Compiles the walk for arrays or for tensors. None for a PyTorch that it cannot read."""
    from abut.backends.cpu import compiler

    tensors = array_type is not np.ndarray
    particulars = (_dlpack_export(), *_tensor_internals()) if tensors else ()
    if not all(particulars):
        return None
    context = np.array(Context(id(None), id(True), id(array_type), *particulars), np.int64)
    address = compiler.load(walk(_HEAD_BYTES, tensors)).address
    definition = _MethodDefinition(b"walk", address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # the function only borrows it
    pointer, instance = ctypes.c_void_p, ctypes.py_object
    create = _python_api("PyCFunction_NewEx", instance, pointer, instance, pointer)
    function: Walk = create(ctypes.addressof(definition), context.tobytes(), None)
    return function


def _python_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def _dlpack_export() -> int:
    """The address of PyTorch's function that describes a tensor, or 0."""
    capsule = getattr(loaded_torch().Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    unwrap = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    api = unwrap(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(api).value != _DLPACK_MAJOR_VERSION:
        return 0
    # DLPackExchangeAPI holds the version, an older table, three other functions, and then this.
    return int((ctypes.c_int64 * 6).from_address(api)[5])


def _tensor_internals() -> tuple[int, int, int]:
    """The last three fields of a `Context`, or zeros if this PyTorch is not as expected.

    DLPack tells neither whether a tensor needs a gradient nor whether it is lazily negated or
    conjugated, and asking through Python costs most of what `torch.stack` spends on a tensor. So
    the walk asks the TensorImpl. Where that keeps its dispatch keys is not public: it is found
    here, from tensors whose keys are known.
    """
    torch = loaded_torch()
    with torch.inference_mode(False):
        plain = torch.zeros(1, dtype=torch.complex64, device="cpu")
        samples = [plain, plain.conj(), plain.conj().imag]
    method = getattr(ctypes.CDLL(torch._C.__file__), _REQUIRES_GRAD, None)
    keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    pointers = list(map(first_field, samples))
    if method and pointers == [sample._cdata for sample in samples] and len(set(keys)) == len(keys):
        contents = [(ctypes.c_int64 * _TENSOR_IMPL_WORDS).from_address(one) for one in pointers]
        for word in range(_TENSOR_IMPL_WORDS):
            if [content[word] for content in contents] == keys:
                return ctypes.cast(method, ctypes.c_void_p).value or 0, word * 8, ~keys[0]
    return 0, 0, 0
