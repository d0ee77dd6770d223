"""The public functions that join arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, get_args

import numpy as np

from abut.backends import registry
from abut.interop.host import is_tensor, is_torch_compiling, is_traced
from abut.ir.dtypes import loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.joining import PADDINGS
from abut.ir.spec import Quant
from abut.joins import fast, torch_ops
from abut.joins.dispatch import (
    MOST_TINY_INPUTS,
    join_request,
    join_without_options,
    try_torch_function,
)
from abut.joins.inputs import as_inputs, chosen_axis, flattened, map_values
from abut.joins.request import Casting, Fill, Request

_CASTINGS, _SEQUENCES = get_args(Casting), (list, tuple)


class Options(TypedDict, total=False):
    """The keywords of a join. As parameters with defaults, they would slow down a tiny one."""

    dtype: Any
    casting: Casting
    order: str | None
    pad: str | None
    fill: Any
    quant: Quant | None
    device: str | Sequence[str] | None


def concatenate(
    arrays: Sequence[Any],
    axis: int | None = 0,
    out: Any = None,
    *,
    dim: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Joins arrays or tensors along an existing axis, as `numpy.concatenate` and `torch.cat` do.

    Args:
        dim: The axis, as PyTorch spells it.
        dtype, casting: As in NumPy.
        order: "K" keeps the memory order that the inputs share, and "C" forces C order. By default
            it is "K" for arrays, and what PyTorch would choose for tensors.
        pad, fill: "start", "center" or "end" admits inputs whose other extents differ.
        quant: The parameters of a quantized result.
        device: Where to join arrays that are on the host.
    """
    if dim is not None:
        axis = dim if axis == 0 else chosen_axis(axis, dim)
    if options:
        return _join_with_options("concatenate", arrays, axis, out, options)
    return join_without_options(arrays, axis, False, out)


def cat(tensors: Sequence[Any], dim: int = 0, *, out: Any = None, **options: Any) -> Any:
    """`concatenate`, as PyTorch spells it."""
    if type(tensors) not in _SEQUENCES and is_tensor(tensors):
        raise DTypeError("tensors is one tensor; expected a list or a tuple of them")
    if options:
        axis = chosen_axis(dim, options.pop("axis", None))
        return concatenate(tensors, axis, out, **options)
    return join_without_options(tensors, dim, False, out)


def stack(
    arrays: Sequence[Any],
    axis: int = 0,
    out: Any = None,
    *,
    dim: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Joins arrays or tensors along a new axis, as `numpy.stack` does. See `concatenate`."""
    if dim is not None:
        axis = dim if axis == 0 else chosen_axis(axis, dim)
    if options:
        return _join_with_options("stack", arrays, axis, out, options)
    return join_without_options(arrays, axis, True, out)


def _join_with_options(kind: str, arrays: Any, axis: Any, out: Any, options: Options) -> Any:
    if unknown := [name for name in options if name not in Options.__annotations__]:
        raise DTypeError(f"{kind} has no keyword {unknown[0]!r}")
    stacks = kind == "stack"
    if out is None and is_traced(arrays) and _is_traceable(arrays, options):
        return _join_traced(arrays, axis, stacks, options)
    inputs = as_inputs(arrays)
    if axis is None and not stacks:
        inputs, axis = flattened(inputs), 0
    return join_request(axis_request(kind, axis, **options), inputs, out)


def _is_traceable(tensors: Any, options: Options) -> bool:
    """Whether nothing but PyTorch's own operations may run, and they can do it."""
    is_plain = options.get("quant") is None and options.get("device") is None
    is_known = options.get("pad") in (None, *PADDINGS) and options.get("order") in (None, "K", "C")
    return is_plain and is_known and (is_torch_compiling() or not all(map(is_tensor, tensors)))


def _join_traced(tensors: Any, axis: Any, stacks: bool, options: Options) -> Any:
    if (dtype := options.get("dtype")) is not None:
        torch = loaded_torch()
        dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        dtype = dtype if isinstance(dtype, torch.dtype) else torch_dtype(numpy_dtype(dtype))
        tensors = [tensor.to(dtype) for tensor in tensors]
    if axis is None and not stacks:
        tensors, axis = [tensor.reshape(-1) for tensor in tensors], 0
    result = torch_ops.join_along_axis(
        tensors, axis, stacks, options.get("pad"), options.get("fill", 0)
    )
    return result.contiguous() if options.get("order") == "C" else result


def assemble(
    arrays: Sequence[Any],
    origins: Sequence[Sequence[int]],
    out: Any = None,
    *,
    shape: Sequence[int] | None = None,
    fill: Any = None,
    dtype: Any = None,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Any:
    """Places each input with its first element at its origin.

    The result has `shape`, or that of `out`, or else the smallest that holds every input. Overlaps
    are errors, and so are gaps unless `fill` is given.
    """
    shape = getattr(out, "shape", None) if shape is None else shape
    request = assembly_request(origins, shape, fill, dtype, quant, device)
    return join_request(request, as_inputs(arrays), out)


def hstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the second axis, or the first of vectors. Takes `concatenate`'s keywords."""
    if not options and (result := try_torch_function("hstack", tup)) is not None:
        return result
    inputs = as_inputs(tup)
    rank = 0 if options else getattr(inputs[0], "ndim", 0)
    if rank and (result := fast.try_join(inputs, int(rank > 1), False, None)) is not None:
        return result
    inputs = _with_axes(inputs, {0: (None,)})
    return concatenate(inputs, 0 if len(inputs[0].shape) == 1 else 1, **options)


def vstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the first axis, with vectors as rows. Takes `concatenate`'s keywords."""
    return _join_with_new_axes("vstack", tup, 0, {0: (None, None), 1: (None, ...)}, options)


def dstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the third axis, with matrices as planes. Takes `concatenate`'s keywords."""
    expansions = {0: (None, None, None), 1: (None, ..., None), 2: (..., None)}
    return _join_with_new_axes("dstack", tup, 2, expansions, options)


def column_stack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the second axis, with vectors as columns. Takes `concatenate`'s keywords."""
    return _join_with_new_axes("column_stack", tup, 1, {0: (None, None), 1: (..., None)}, options)


def axis_request(
    kind: str,
    axis: int = 0,
    dtype: Any = None,
    casting: Casting = "same_kind",
    order: str | None = None,
    pad: str | None = None,
    fill: Any = 0,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Request:
    """The options of `concatenate` or `stack`, checked as far as they can be without inputs."""
    if order not in (None, "K", "C"):
        raise ArgumentError(f"order is {order!r}; expected 'K' or 'C'")
    if casting not in _CASTINGS:
        raise ArgumentError(f"casting is {casting!r}; expected one of {_CASTINGS}")
    if quant is not None and not isinstance(quant, Quant):
        raise DTypeError(f"quant is {quant!r}; expected an abut.Quant")
    dtype = None if dtype is None else numpy_dtype(dtype)
    border = None if pad is None else Fill.of(fill)
    names = () if device is None else tuple([one.name for one in registry.choose(device)])
    options = (dtype, casting, order, pad, border, quant)
    return Request(kind, operator.index(axis), *options, device=names)


def assembly_request(
    origins: Sequence[Sequence[int]],
    shape: Sequence[int] | None = None,
    fill: Any = None,
    dtype: Any = None,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Request:
    try:
        rows = origins.tolist() if hasattr(origins, "tolist") else origins
        corners = tuple(map(tuple, rows))
    except TypeError:
        raise ShapeError("an origin is not a sequence; expected a number for each axis") from None
    return axis_request("assemble", dtype=dtype, order="K", quant=quant, device=device)._replace(
        origins=corners,
        shape=None if shape is None else tuple(map(operator.index, shape)),
        fill=None if fill is None else Fill.of(fill),
    )


def _with_axes(inputs: tuple[Any, ...], expansions: dict[int, tuple[Any, ...]]) -> tuple[Any, ...]:
    """The inputs, those whose rank is in `expansions` indexed so as to gain axes."""

    if min([getattr(one, "ndim", 0) for one in inputs]) > max(expansions):
        return inputs

    def expanded(array: Any) -> Any:
        return array[expansions[array.ndim]] if array.ndim in expansions else array

    return tuple(
        [expanded(one) if type(one) is np.ndarray else map_values(expanded, one) for one in inputs]
    )


def _join_with_new_axes(
    name: str,
    arrays: Any,
    axis: int,
    expansions: dict[int, tuple[Any, ...]],
    options: dict[str, Any],
) -> Any:
    if not options and (result := try_torch_function(name, arrays)) is not None:
        return result
    # Inputs of rank `short` lack only `axis`, so stacking them spares a view of each.
    inputs, short = as_inputs(arrays), max(expansions)
    if not options and (rank := getattr(inputs[0], "ndim", 0)) >= short:
        result = fast.try_join(inputs, axis, rank == short, None)
        if result is not None:
            return result
    is_few = type(inputs[0]) is np.ndarray and len(inputs) <= MOST_TINY_INPUTS  # np.stack is slow
    is_alike = {getattr(one, "ndim", -1) for one in inputs} == {short}
    if not is_few and is_alike:
        return stack(inputs, axis, **options)
    return concatenate(_with_axes(inputs, expansions), axis, **options)
