"""The fallback: NumPy or PyTorch does what no kernel serves, or what would not repay one."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from abut.interop import casts, result_pool
from abut.interop.host import (
    are_plain_tensors,
    as_bare,
    is_plain_tensor,
    is_tensor,
    is_torch_compiling,
    overrides_numpy,
)
from abut.interop.storage import as_result, borrowed
from abut.ir import originals
from abut.ir.dtypes import loaded_torch, numpy_dtype
from abut.ir.errors import Error, as_torchs
from abut.ir.spec import Array, Spec
from abut.joins import torch_ops
from abut.joins.quantized import requantize, with_quant
from abut.joins.request import (
    Request,
    ResolvedJoin,
    cast_types,
    regions,
    resolve_arrays,
    spec_of,
)

_TORCH_CASTINGS = ("same_kind", "unsafe")  # the rules that its promotion always satisfies
_OVERLAP_WORK = 1000  # steps to spend on showing that interleaved arrays share no element


def join(request: Request, arrays: Sequence[Any], out: Any) -> Any:
    """`arrays` are all tensors, or none is."""
    is_torch = is_tensor(arrays[0])
    if is_torch:
        if not request.is_copy or out is not None or request.casting not in _TORCH_CASTINGS:
            return _join_tensors(request, arrays, out)
    elif not request.is_numpy_call:
        return _join_arrays(request, bare_inputs(arrays), out)
    elif out is not None and not _suits_numpy(arrays, out):
        return _join_arrays(request, list(map(np.asarray, arrays)), out)
    try:
        if is_torch:
            result = _call_torch(arrays, request.axis, request.stacks, None)
        else:
            result = _call_numpy(request, arrays, out)
    except (ValueError, TypeError, IndexError, RuntimeError):
        _raise_if_invalid(request, arrays, out)
        raise
    return _in_order(result, request, arrays) if out is None else result


def call_torch(tensors: Any, axis: Any, stacks: bool, out: Any) -> Any:
    """PyTorch's own call, for a plain join that something is tracing."""
    tensors = tuple(tensors) if is_tensor(tensors) else tensors
    if axis is None and not stacks:
        tensors, axis = [tensor.reshape(-1) for tensor in tensors], 0
    if (
        is_torch_compiling()
        or not isinstance(tensors, list | tuple)
        or not all(map(is_tensor, tensors))
    ):
        return _call_torch(tensors, axis, stacks, out)
    try:
        return _call_torch(tensors, axis, stacks, out)
    except (ValueError, IndexError, RuntimeError):
        try:
            _raise_if_invalid(Request("stack" if stacks else "concatenate", axis), tensors, None)
        except Error as error:
            raise as_torchs(error) from None
        raise


def resize_empty_out(request: Request, tensors: Sequence[Any], out: Any) -> bool:
    """Resizes an `out` that is an empty tensor, as PyTorch does, if the join is valid."""
    if not is_tensor(out) or out.numel():
        return False
    any_type = request._replace(dtype=None, casting="unsafe")
    shape = resolve_arrays(any_type, tensors, None).output.shape
    if out.shape == shape:
        return False
    join = resolve_arrays(request, tensors, Spec(shape, numpy_dtype(out.dtype)))
    out.resize_(math.prod(shape))
    out.as_strided_(shape, [stride // out.itemsize for stride in join.strides])
    return True


def bare_inputs(arrays: Sequence[Any]) -> list[Array]:
    """For a join that NumPy has no function for, and so cannot hand to the inputs' own library."""
    return [
        array if type(array) is np.ndarray else as_bare(array, f"input {index}")
        for index, array in enumerate(arrays)
    ]


def _raise_if_invalid(request: Request, arrays: Sequence[Any], out: Any) -> None:
    """The rules name the input at fault. If they find none, the library's error has to do."""
    try:
        resolve_arrays(request, arrays, spec_of(out))
    except Error as error:
        raise error from None
    except (TypeError, ValueError):  # such as a lazy array whose extents are not known yet
        return


def fill_gaps(join: ResolvedJoin, whole: Array) -> None:
    for origin, shape in join.layout.gaps():
        index: Any = tuple(map(slice, origin, map(operator.add, origin, shape)))
        whole[index] = join.fill


def check_cast_values(join: ResolvedJoin, request: Request, arrays: Sequence[Array]) -> None:
    """Raises whatever NumPy would over the values that the join casts, and writes nothing."""
    dtype = join.output.dtype
    if not any(casts.may_fail(source, dtype) for source in cast_types(join, request)):
        return
    for array, quant in zip(arrays, request.input_quants(len(arrays)), strict=True):
        for piece in casts.pieces(array):
            requantize(piece, quant, None, dtype).astype(dtype)


def _suits_numpy(arrays: Sequence[Any], out: Array) -> bool:
    """NumPy would overwrite an input that overlaps `out`, and can fail a cast half-way through."""
    return any(map(overrides_numpy, arrays)) or all(
        isinstance(array, np.ndarray) and array.dtype == out.dtype and not _overlaps(array, out)
        for array in arrays
    )


def _overlaps(array: Array, whole: Array) -> bool:
    return np.may_share_memory(array, whole, _OVERLAP_WORK)  # type: ignore[arg-type]


def _call_numpy(request: Request, arrays: Sequence[Any], out: Any) -> Any:
    function: Any = originals.stack if request.stacks else originals.concatenate
    # Other libraries' arrays take few of the keywords, so only those that matter are passed.
    options: dict[str, Any] = {} if out is None else {"out": out}
    if request.dtype is not None or request.casting != "same_kind":
        options |= {"dtype": request.dtype, "casting": request.casting}
    return function(arrays, axis=request.axis, **options)


def _call_torch(tensors: Any, axis: Any, stacks: bool, out: Any) -> Any:
    function = originals.of_torch().stack if stacks else originals.of_torch().cat
    return function(tensors, axis) if out is None else function(tensors, axis, out=out)


def _in_order(result: Any, request: Request, arrays: Sequence[Any]) -> Any:
    """The libraries have their own rules for the order in memory, which agree with ours for C."""
    if is_tensor(result):
        if result.layout is not loaded_torch().strided or request.order is None:
            return result
        if request.order == "C" or all(tensor.is_contiguous() for tensor in arrays):
            return result.contiguous()
        if not is_plain_tensor(result):
            return result
    elif type(result) is not np.ndarray or result.flags.c_contiguous:
        return result
    join = resolve_arrays(request, arrays, None)
    values = borrowed(result) if is_tensor(result) else result
    if (values if join.order is None else values.transpose(join.order)).flags.c_contiguous:
        return result
    ordered = _allocate(join)
    ordered[...] = values
    return as_result(ordered) if is_tensor(result) else ordered


def _join_tensors(request: Request, tensors: Sequence[Any], out: Any) -> Any:
    """By PyTorch if it has to see the join, and otherwise by NumPy."""
    join = resolve_arrays(request, tensors, spec_of(out))
    quant = join.output.quant
    if quant is None and not are_plain_tensors(tensors, out):
        result = torch_ops.join(request, join, tensors)
        return _in_order(result, request, tensors) if out is None else out.copy_(result)
    whole = _allocate(join) if out is None else borrowed(out)
    arrays: Sequence[Array] = list(map(borrowed, tensors))
    if out is not None:
        arrays = _without_overlap(request, join, arrays, whole)
    with np.errstate(all="ignore"):  # as in PyTorch's own casts
        _assign(request, join, arrays, whole)
    result = as_result(whole) if out is None else out
    return with_quant(result, quant)


def _join_arrays(request: Request, arrays: Sequence[Array], out: Any) -> Any:
    join = resolve_arrays(request, arrays, spec_of(out))
    if out is None:
        _assign(request, join, arrays, out := _allocate(join))
    else:
        check_cast_values(join, request, arrays)
        _assign(request, join, _without_overlap(request, join, arrays, out), out)
    return with_quant(out, join.output.quant)


def _without_overlap(
    request: Request, join: ResolvedJoin, arrays: Sequence[Array], out: Array
) -> Sequence[Array]:
    """With a copy of each input that overlaps `out`, unless it lies in its own place already."""
    whole = np.asarray(out)
    return [
        array.copy("K") if _overlaps(array, whole) and not _coincide(array, whole[index]) else array
        for index, array in zip(regions(join, request), arrays, strict=True)
    ]


def _coincide(one: Array, other: Array) -> bool:
    """Of two arrays with one shape."""
    return (
        one.dtype == other.dtype
        and one.ctypes.data == other.ctypes.data
        and one.squeeze().strides == other.squeeze().strides
    )


def _assign(request: Request, join: ResolvedJoin, arrays: Sequence[Array], whole: Array) -> None:
    """Input by input, and with no large temporary."""
    dtype, target = join.output.dtype, join.output.quant
    sources = request.input_quants(len(arrays))
    fill_gaps(join, whole)
    for index, array, source in zip(regions(join, request), arrays, sources, strict=True):
        if source is None and target is None:
            whole[index] = array
            continue
        for piece, place in casts.pieces(array, whole[index], writes_last=True):
            place[...] = requantize(piece, source, target, dtype)


def _allocate(join: ResolvedJoin) -> Array:
    output = join.output
    return result_pool.allocate(output.shape, output.dtype, join.strides, output.nbytes)
