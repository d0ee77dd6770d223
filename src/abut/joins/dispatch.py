"""Sends each join down one of three paths: the fast one, the planned one, or its own library's.

The first two give None for a join that they leave to the next.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from numpy import ndarray

from abut.interop.host import is_tensor, is_torch_compiling, is_traced, mark_written
from abut.interop.libraries import check_writable, is_on_device
from abut.ir import originals
from abut.ir.dtypes import loaded_torch
from abut.ir.errors import Error, as_torchs
from abut.joins import devices, fallback, fast, planned
from abut.joins.inputs import adapted, are_plain, as_inputs, flattened, without_subclass
from abut.joins.policy import effort_of_rows, policy
from abut.joins.quantized import Quantized
from abut.joins.request import Request, default_request

MOST_TINY_INPUTS = 32
_FEW_BYTES = 2 << 10  # so few that no axis can make them slow
_CUDA_FACTOR = 200  # a GPU copies so much more in the time that a launch from Python takes
_NUMPYS: Any = (originals.concatenate, originals.stack)
_DECLINED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)

# For PyTorch's tensors, once they have been seen: whether it is compiling, its cat, and its stack.
_torch_functions: dict[type, tuple[Callable[[], bool], Any, Any]] = {}


def join_without_options(arrays: Any, axis: Any, stacks: bool, out: Any) -> Any:
    """A join with no options. A tiny one may cost only a fraction more than its library's call.

    If that call fails, the general way is left to say why.
    """
    try:
        array_type = type(arrays[0])
        if array_type is ndarray:
            if (
                array_type in policy.readers
                and (result := fast.try_join(arrays, axis, stacks, out)) is not None
            ):
                return result
            if (result := _join_tiny_arrays(arrays, axis, stacks, out)) is not None:
                return result
        elif array_type in _torch_functions:
            is_compiling, cat, stack = _torch_functions[array_type]
            if is_compiling():
                return fallback.call_torch(arrays, axis, stacks, out)
            if out is None and _are_tiny(arrays, axis, stacks):
                if axis is None and not stacks:
                    return cat([tensor.reshape(-1) for tensor in arrays])
                return stack(arrays, axis) if stacks else cat(arrays, axis)
            if (result := fast.try_join(arrays, axis, stacks, out)) is not None:
                return result
        elif array_type is list and out is None:
            return _NUMPYS[stacks](arrays, axis=axis)
    except _DECLINED:
        pass
    if is_traced(arrays):
        return fallback.call_torch(arrays, axis, stacks, out)
    inputs = as_inputs(arrays)
    if not _torch_functions and is_tensor(inputs[0]):
        torch, own = loaded_torch(), originals.of_torch()
        functions = (torch.compiler.is_dynamo_compiling, own.cat, own.stack)
        _torch_functions.update(dict.fromkeys([torch.Tensor, torch.nn.Parameter], functions))
    if axis is None and not stacks:
        inputs, axis = flattened(inputs), 0
    return join_request(
        default_request("stack" if stacks else "concatenate", operator.index(axis)), inputs, out
    )


def _are_tiny(arrays: Any, axis: int | None, stacks: bool) -> bool:
    if len(arrays) > MOST_TINY_INPUTS:
        return False
    effort, most = 0, policy.tiny
    for array in arrays:
        effort += array.nbytes
        if effort > most and not getattr(array, "is_cuda", False):
            return False
    if effort > _FEW_BYTES and axis:
        effort += effort_of_rows(arrays, axis, stacks)
    return effort <= most or (effort <= most * _CUDA_FACTOR and getattr(array, "is_cuda", False))


def try_torch_function(name: str, arrays: Any) -> Any:
    """PyTorch's function of that name, if the join is tiny or traced. Otherwise None."""
    try:
        if (array_type := type(arrays[0])) is ndarray:
            return None
        if array_type in _torch_functions and (
            _torch_functions[array_type][0]() or _are_tiny(arrays, 0, False)
        ):
            return getattr(originals.of_torch(), name)(arrays)
    except _DECLINED:
        return None
    return getattr(originals.of_torch(), name)(arrays) if is_traced(arrays) else None


def _join_tiny_arrays(arrays: Any, axis: int | None, stacks: bool, out: Any) -> Any:
    if len(arrays) > MOST_TINY_INPUTS:
        return None
    nbytes = 0
    for array in arrays:
        if type(array) is not ndarray:
            return None
        nbytes += array.nbytes
    if (nbytes > _FEW_BYTES or nbytes > policy.tiny) and not _are_tiny(arrays, axis, stacks):
        return None
    policy.tiny_calls += 1
    if policy.tiny_calls == policy.loading_calls:
        planned.load_readers(ndarray)
    if out is None:
        result = _NUMPYS[stacks](arrays, axis)
        return result if result.flags.forc else None
    # NumPy could fail half-way through `out`, or overwrite an input in it.
    result = _NUMPYS[stacks](arrays, axis, dtype=out.dtype)
    if type(out) is not ndarray or out.shape != result.shape or 0 in out.strides:
        return None
    out[...] = result
    return out


def join_request(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    if is_torch_compiling():  # it would free what only native code uses
        return loaded_torch().compiler.disable(_join_request)(request, inputs, out)
    try:
        return _join_request(request, inputs, out)
    except Error as error:
        if not is_tensor(inputs[0]):
            raise
        raise as_torchs(error) from error.__cause__


def _join_request(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    target = out
    if isinstance(out, Quantized):
        request, target = request.into(out.quant), out.values
    if target is not None:
        check_writable(target)
        target = without_subclass(target)
    # The kernels' own readers refuse whatever needs adapting, and far sooner than Python finds it.
    if (result := try_kernels(request, inputs, target)) is None:
        result = _join_adapted(request, inputs, target)
    if is_tensor(target):
        mark_written(target)
    if isinstance(result, Quantized) and out is not None and not isinstance(out, Quantized):
        return Quantized(out, result.quant)
    return result if out is None else out


def _join_adapted(request: Request, given: tuple[Any, ...], out: Any) -> Any:
    request, inputs = adapted(request, given, out)
    is_input = is_tensor(out) and any(one is out for one in given)
    has_changed = (
        not is_input and fallback.resize_empty_out(request, inputs, out)
    ) or inputs is not given
    names = request.device or (policy.device if policy.device and are_plain(inputs) else ())
    if names and not is_on_device(inputs[0]):
        request, has_changed = request._replace(device=()), True
        if (result := devices.join_by_upload(request, inputs, out, names)) is not None:
            return result
    is_worth_a_try = planned.load_readers_if_due(request, inputs) or has_changed
    result = try_kernels(request, inputs, out) if is_worth_a_try else None
    return fallback.join(request, inputs, out) if result is None else result


def try_kernels(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    """The fast path, or the planned one on the device that the inputs are on."""
    if is_on_device(inputs[0]):
        return devices.try_join(request, inputs, out)
    if request.device or type(inputs[0]) not in policy.readers:
        return None
    result = fast.try_request(request, inputs, out)
    return planned.try_join(request, inputs, out) if result is None else result
