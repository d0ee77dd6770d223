"""Takes a join's inputs as callers have them, and sends it the way that suits them.

Each way has a `try_join`, which gives None for a join that it leaves to the next.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from abut.interop.host import as_numpy, is_only_dlpack, is_tensor, is_torch_compiling, mark_written
from abut.interop.libraries import check_writable, is_on_device
from abut.ir.dtypes import loaded_torch
from abut.ir.errors import DTypeError, ShapeError
from abut.ir.joining import normalize_axis
from abut.joins import compiled, dense, devices, direct
from abut.joins.quantized import Quantized
from abut.joins.request import Request


def as_inputs(arrays: Any) -> tuple[Any, ...]:
    """A tuple keeps each input alive and in place, whatever another thread does to the list."""
    if not hasattr(arrays, "__getitem__") or isinstance(arrays, dict):
        raise DTypeError(f"the inputs are a {type(arrays).__name__}; expected a sequence")
    if not (inputs := tuple(arrays)):
        raise ShapeError("there are no inputs; expected at least one")
    return inputs


def join(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    if is_torch_compiling():
        return loaded_torch().compiler.disable(join)(request, inputs, out)
    if isinstance(out, Quantized):
        join(request.into(out.quant), inputs, out.values)
        return out
    if out is not None:
        check_writable(out)
    result = None
    if not request.device:
        if (result := dense.try_request(request, inputs, out)) is not None:
            return result
        result = compiled.try_join(request, inputs, out)
    if result is None:
        result = _join_any(request, inputs, out)
    if out is not None and is_tensor(out):
        mark_written(out)
    return result


def _join_any(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    """A join that the kernels have declined, at least with the inputs as they are."""
    if is_on_device(inputs[0]) and (result := devices.try_join(request, inputs, out)) is not None:
        return result
    kinds = set(map(type, inputs))
    if Quantized in kinds:
        quants = tuple([one.quant if type(one) is Quantized else None for one in inputs])
        values = tuple([one.values if type(one) is Quantized else one for one in inputs])
        return join(request._replace(quants=quants), values, out)

    if kinds != {np.ndarray} or not isinstance(out, np.ndarray | None):
        devices.check_on_host(inputs, out, kinds)
        _check_one_library(inputs, out, kinds)
        adapt = _without_placeholders if is_tensor(inputs[0]) else _from_dlpack
        if adapted := adapt(request, inputs):
            return join(request, adapted, out)
    if request.device and not is_on_device(inputs[0]):
        result = devices.there_and_back(request, inputs, out)
        return join(request._replace(device=()), inputs, out) if result is None else result
    is_native = kinds == {np.ndarray} or kinds == {getattr(loaded_torch(), "Tensor", None)}
    if is_native and compiled.wake(request, inputs):
        return join(request, inputs, out)
    return direct.join(request, inputs, out)


def _check_one_library(inputs: tuple[Any, ...], out: Any, kinds: set[type]) -> None:
    tensors = is_tensor(inputs[0])
    named = {} if out is None else {"out": out}
    if len(kinds) > 1:
        named |= {f"input {index}": one for index, one in enumerate(inputs)}
    for name, one in named.items():
        if is_tensor(one) != tensors:
            raise DTypeError(
                f"{name} is a {type(one).__name__} and input 0 a {type(inputs[0]).__name__}; "
                "expected all to be tensors, or none"
            )


def _from_dlpack(_: Request, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """With other libraries' arrays as NumPy's, unless they take over NumPy's functions."""
    alien = list(map(is_only_dlpack, inputs))
    if not any(alien):
        return None
    return tuple(as_numpy(x) if flag else x for x, flag in zip(inputs, alien, strict=True))


def _without_placeholders(request: Request, tensors: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """`torch.cat` lets a tensor of shape (0,) stand for an empty one of any rank."""
    if request.kind != "concatenate" or len({tensor.ndim for tensor in tensors}) == 1:
        return None
    placeholders = [tensor.shape == (0,) for tensor in tensors]
    if not any(placeholders) or not (shape := list(tensors[placeholders.index(False)].shape)):
        return None
    if len(shape) == 1:
        return None
    shape[normalize_axis(request.axis, len(shape))] = 0
    return tuple(
        x.reshape(shape) if flag else x for x, flag in zip(tensors, placeholders, strict=True)
    )
