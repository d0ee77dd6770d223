"""A join's inputs as callers have them, brought to the plain arrays or tensors that paths take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from abut.interop.device import DeviceArray
from abut.interop.host import as_numpy, is_plain_tensor, is_tensor, overrides_numpy
from abut.interop.libraries import is_on_device
from abut.ir.errors import ArgumentError, DTypeError, TensorShapeError
from abut.ir.joining import normalize_axis
from abut.joins import devices, resident
from abut.joins.quantized import Quantized
from abut.joins.request import Request


def as_inputs(arrays: Any) -> tuple[Any, ...]:
    """A tuple keeps each input alive and in place, whatever another thread does to the list."""
    if not hasattr(arrays, "__getitem__") or isinstance(arrays, dict):
        raise DTypeError(f"the inputs are a {type(arrays).__name__}; expected a sequence")
    if not (inputs := tuple(arrays)):
        raise TensorShapeError("there are no inputs; expected at least one")
    return inputs


def chosen_axis(axis: Any, dim: Any) -> Any:
    if dim is not None and axis != 0:
        raise ArgumentError(f"axis is {axis} and dim is {dim}; expected only one of them")
    return axis if dim is None else dim


def are_plain(inputs: tuple[Any, ...]) -> bool:
    """Whether all are NumPy's own arrays, or all are tensors that are no more than their memory."""
    array_types = set(map(type, inputs))
    return array_types == {np.ndarray} or (
        len(array_types) == 1 and all(is_tensor(x) and is_plain_tensor(x) for x in inputs)
    )


def adapted(request: Request, inputs: tuple[Any, ...], out: Any) -> tuple[Request, tuple[Any, ...]]:
    """The very same inputs, if there is nothing to do."""
    if Quantized in (array_types := set(map(type, inputs))):
        quants = tuple([one.quant if type(one) is Quantized else None for one in inputs])
        inputs = tuple([one.values if type(one) is Quantized else one for one in inputs])
        request, array_types = request._replace(quants=quants), set(map(type, inputs))
    if array_types == {np.ndarray} and isinstance(out, np.ndarray | None):
        return request, inputs
    devices.check_on_host(inputs, out, array_types)
    _check_one_library(inputs, out, array_types)
    if is_tensor(inputs[0]):
        return request, _without_placeholders(request, inputs)
    # For a join that NumPy lacks, what a conversion would lose is refused later.
    if request.is_numpy_call and not any(map(overrides_numpy, inputs)):
        return request, tuple(map(converted, inputs))
    return request, tuple(map(without_subclass, inputs))


def without_subclass(array: Any) -> Any:
    """A plain view of a memory-mapped array, or of any subclass that NumPy's joins would drop."""
    is_dropped = isinstance(array, np.ndarray) and array.__array_priority__ <= 0
    return np.asarray(array) if is_dropped and not overrides_numpy(array) else array


def converted(array: Any) -> Any:
    """As NumPy's joins would convert it. Tensors, and arrays on a GPU, stay as they are."""
    return array if is_tensor(array) or is_on_device(array) else without_subclass(as_numpy(array))


def flattened(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not all(type(one) is np.ndarray for one in inputs):
        # Here alone NumPy takes Python numbers, which adopt the type of the arrays beside them.
        dtypes = [one.dtype for one in inputs if isinstance(one, np.ndarray | np.generic)]
        inputs = tuple(
            np.asarray(one, np.result_type(one, *dtypes)) if type(one) in (int, float) else one
            for one in inputs
        )
    return tuple(map_values(_flat, one) for one in inputs)


def _flat(array: Any) -> Any:
    if isinstance(array, np.matrix):  # which would keep two axes
        return np.ravel(array)
    if type(array) is DeviceArray and not array.is_c_ordered:
        array = resident.copy(array.library, array)
    return array.reshape(-1)


def map_values(function: Callable[[Any], Any], array: Any) -> Any:
    """`function` of an input as an array or a tensor, quantized as the input is."""
    if isinstance(array, Quantized):
        return Quantized(function(array.values), array.quant)
    # Such as Dask's arrays, which NumPy's functions leave to their own library.
    is_own = hasattr(array, "__array_function__")
    return function(array if is_own else converted(array))


def _check_one_library(inputs: tuple[Any, ...], out: Any, array_types: set[type]) -> None:
    is_torch = is_tensor(inputs[0])
    named = {} if out is None else {"out": out}
    if len(array_types) > 1:
        named |= {f"input {index}": one for index, one in enumerate(inputs)}
    for name, one in named.items():
        if is_tensor(one) != is_torch:
            raise DTypeError(
                f"{name} is a {type(one).__name__} and input 0 a {type(inputs[0]).__name__}; "
                "expected all to be tensors, or none"
            )


def _without_placeholders(request: Request, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """`torch.cat` lets a tensor of shape (0,) stand for an empty one of any rank."""
    if request.kind != "concatenate" or len({tensor.ndim for tensor in tensors}) == 1:
        return tensors
    placeholders = [tensor.shape == (0,) for tensor in tensors]
    if not any(placeholders) or len(shape := list(tensors[placeholders.index(False)].shape)) < 2:
        return tensors
    shape[normalize_axis(request.axis, len(shape))] = 0
    return tuple(
        x.reshape(shape) if flag else x for x, flag in zip(tensors, placeholders, strict=True)
    )
