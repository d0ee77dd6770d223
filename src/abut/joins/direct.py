"""Joins by NumPy or PyTorch: for what no kernel serves, and for what is too small to repay one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.interop import pool
from abut.interop.headers import Headers
from abut.interop.host import as_numpy, byte_strides, is_plain_tensor, is_tensor, like
from abut.ir import joining
from abut.ir.dtypes import loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import Error
from abut.ir.spec import Array, Spec
from abut.joins.quantized import Quantized, requantise
from abut.joins.request import Join, Request, resolve

_TORCH_CASTINGS = ("same_kind", "unsafe")  # the rules that its promotion always satisfies


def join(request: Request, arrays: Sequence[Any], out: Any) -> Any:
    """`arrays` are all tensors, or none is."""
    tensors = is_tensor(arrays[0])
    has_options = (
        request.dtype is not None or out is not None or request.casting not in _TORCH_CASTINGS
    )
    if not request.is_plain or (tensors and has_options):
        return _assign(request, arrays, out)
    try:
        result = _call_torch(request, arrays) if tensors else _call_numpy(request, arrays, out)
    except (ValueError, TypeError, IndexError, RuntimeError):
        # The rules name the input at fault. If they find none, the library's error has to do.
        try:
            resolve_arrays(request, arrays, out)
        except Error as error:
            raise error from None
        raise
    return _in_order(result, request, arrays) if out is None else result


def resolve_arrays(request: Request, arrays: Sequence[Any], out: Any) -> Join:
    tensors = is_tensor(arrays[0])
    arrays = arrays if tensors else list(map(np.asarray, arrays))
    shapes = joining.shape_table([array.shape for array in arrays])
    strides = joining.shape_table([byte_strides(array) for array in arrays])
    headers = Headers.of(shapes, strides, [array.dtype for array in arrays])
    return resolve(request, headers, spec_of(out), tensors)


def spec_of(array: Any) -> Spec | None:
    return None if array is None else Spec(array.shape, numpy_dtype(array.dtype))


def regions(join: Join, request: Request) -> list[tuple[Any, ...]]:
    """For each input, the index that gives its part of the output, in the input's own shape."""
    origins, shapes = join.layout.inputs
    bounds = zip(origins.T.tolist(), (origins + shapes).T.tolist(), strict=True)
    indices: list[Any] = [map(slice, starts, stops) for starts, stops in bounds]
    if request.kind == "stack":
        indices[request.axis] = range(len(origins))
    return list(zip(*indices, [...] * len(origins), strict=True))


def _call_numpy(request: Request, arrays: Sequence[Any], out: Any) -> Any:
    function: Any = np.stack if request.kind == "stack" else np.concatenate
    if out is None:
        if request.dtype is None and request.casting == "same_kind":  # all that some types take
            return function(arrays, request.axis)
        return function(arrays, request.axis, dtype=request.dtype, casting=request.casting)
    # NumPy would overwrite an input that overlaps `out`, and can fail a cast half-way through.
    is_safe = all(
        getattr(array, "dtype", None) is out.dtype and not np.may_share_memory(array, out)
        for array in arrays
    )
    target = out if is_safe else np.empty_like(out)
    function(arrays, request.axis, target, dtype=request.dtype, casting=request.casting)
    if not is_safe:
        out[...] = target
    return out


def _call_torch(request: Request, tensors: Sequence[Any]) -> Any:
    torch = loaded_torch()
    return (torch.stack if request.kind == "stack" else torch.cat)(tensors, request.axis)


def _in_order(result: Any, request: Request, arrays: Sequence[Any]) -> Any:
    """The libraries have their own rules for the order in memory, which agree with ours for C."""
    if is_tensor(result):
        if result.layout is not loaded_torch().strided:
            return result
        if request.order == "C" or all(tensor.is_contiguous() for tensor in arrays):
            return result.contiguous()
        if not is_plain_tensor(result):
            return result
    elif type(result) is not np.ndarray or result.flags.c_contiguous:
        return result
    join, values = resolve_arrays(request, arrays, None), as_numpy(result)
    if (values if join.order is None else values.transpose(join.order)).flags.c_contiguous:
        return result
    ordered = _allocate(join)
    ordered[...] = values
    return like(ordered, result)


def _assign(request: Request, arrays: Sequence[Any], out: Any) -> Any:
    """Input by input: by PyTorch if it has to see the assignments, and otherwise by NumPy."""
    join, example = resolve_arrays(request, arrays, out), arrays[0]
    dtype, quant = join.output.dtype, join.output.quant
    operands = arrays if out is None else [*arrays, out]
    is_quantised = request.quants or quant is not None
    if is_tensor(example) and not is_quantised and not all(map(is_plain_tensor, operands)):
        result = whole = example.new_empty(join.output.shape, dtype=torch_dtype(dtype))
        fill = None if join.fill is None else join.fill.item()
    else:
        arrays, fill = list(map(as_numpy, arrays)), join.fill
        whole = None if out is None else as_numpy(out)
        if whole is None or any(np.may_share_memory(whole, array) for array in arrays):
            whole = _allocate(join)
            result = like(whole, example)
        else:
            result = out
    if is_quantised:
        quants = request.quants or [None] * len(arrays)
        arrays = [requantise(x, q, quant, dtype) for x, q in zip(arrays, quants, strict=True)]
    if join.layout.unfilled is not None:
        whole[...] = fill
    for index, array in zip(regions(join, request), arrays, strict=True):
        whole[index] = array
    if out is not None and result is not out:
        out[...], result = result, out
    return result if quant is None else Quantized(result, quant)


def _allocate(join: Join) -> Array:
    output = join.output
    return pool.allocate(output.shape, output.dtype, join.strides, output.nbytes)
