"""The public functions that join arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, get_args

import numpy as np

from abut.backends import registry
from abut.interop.device import DeviceArray
from abut.interop.libraries import as_array
from abut.ir.dtypes import numpy_dtype
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.spec import Quant
from abut.joins import dense, tiny
from abut.joins.compiled import readers
from abut.joins.dispatch import as_inputs, join
from abut.joins.quantized import Quantized
from abut.joins.request import Casting, Fill, Request, plain_request

_CASTINGS = get_args(Casting)


def concatenate(
    arrays: Sequence[Any],
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Casting = "same_kind",
    order: str = "K",
    pad: str | None = None,
    fill: Any = 0,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Any:
    """Joins arrays or tensors along an existing axis, as `numpy.concatenate` does.

    `order="K"` keeps the memory order that the inputs share, and `order="C"` forces C order.
    `pad="center"` or `pad="end"` admits inputs whose other extents differ, with `fill` around
    them. `quant` sets the parameters of a quantised result.
    """
    if (
        pad is None
        and quant is None
        and device is None
        and casting == "same_kind"
        and order == "K"
        and type(axis) is int
    ):
        result = dense.try_join(arrays, axis, False, out) if readers and dtype is None else None
        if result is None:
            result = tiny.try_join(arrays, axis, False, out, dtype)
        if result is not None:
            return result
        if dtype is None:
            return join(plain_request("concatenate", axis), as_inputs(arrays), out)
    inputs = as_inputs(arrays)
    if axis is None:
        inputs, axis = flattened(inputs), 0
    request = axis_request("concatenate", axis, dtype, casting, order, pad, fill, quant, device)
    return join(request, inputs, out)


def stack(
    arrays: Sequence[Any],
    axis: int = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Casting = "same_kind",
    order: str = "K",
    pad: str | None = None,
    fill: Any = 0,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Any:
    """Joins arrays or tensors along a new axis, as `numpy.stack` does. See `concatenate`."""
    if (
        pad is None
        and quant is None
        and device is None
        and casting == "same_kind"
        and order == "K"
        and type(axis) is int
    ):
        result = dense.try_join(arrays, axis, True, out) if readers and dtype is None else None
        if result is None:
            result = tiny.try_join(arrays, axis, True, out, dtype)
        if result is not None:
            return result
        if dtype is None:
            return join(plain_request("stack", axis), as_inputs(arrays), out)
    request = axis_request("stack", axis, dtype, casting, order, pad, fill, quant, device)
    return join(request, as_inputs(arrays), out)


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
    return join(request, as_inputs(arrays), out)


def hstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the second axis, or the first of vectors. Takes `concatenate`'s keywords."""
    inputs = as_inputs(tup)
    if not options and (rank := getattr(inputs[0], "ndim", 0)):
        result = dense.try_join(inputs, 0 if rank == 1 else 1, False, None)
        if result is not None:
            return result
    inputs = _with_axes(inputs, {0: (None,)})
    return concatenate(inputs, 0 if len(inputs[0].shape) == 1 else 1, **options)


def vstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the first axis, with vectors as rows. Takes `concatenate`'s keywords."""
    return _join_lifted(tup, 0, {0: (None, None), 1: (None, ...)}, options)


def dstack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the third axis, with matrices as planes. Takes `concatenate`'s keywords."""
    lifts = {0: (None, None, None), 1: (None, ..., None), 2: (..., None)}
    return _join_lifted(tup, 2, lifts, options)


def column_stack(tup: Sequence[Any], **options: Any) -> Any:
    """Joins along the second axis, with vectors as columns. Takes `concatenate`'s keywords."""
    return _join_lifted(tup, 1, {0: (None, None), 1: (..., None)}, options)


def axis_request(
    kind: str,
    axis: int = 0,
    dtype: Any = None,
    casting: Casting = "same_kind",
    order: str = "K",
    pad: str | None = None,
    fill: Any = 0,
    quant: Quant | None = None,
    device: str | Sequence[str] | None = None,
) -> Request:
    """The options of `concatenate` or `stack`, checked as far as they can be without inputs."""
    if order not in ("K", "C"):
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
    return axis_request("assemble", dtype=dtype, quant=quant, device=device)._replace(
        origins=corners,
        shape=None if shape is None else tuple(map(operator.index, shape)),
        fill=None if fill is None else Fill.of(fill),
    )


def flattened(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not all(type(one) is np.ndarray for one in inputs):
        # Here alone NumPy takes Python numbers, which adopt the type of the arrays beside them.
        dtypes = [one.dtype for one in inputs if isinstance(one, np.ndarray | np.generic)]
        inputs = tuple(
            np.asarray(one, np.result_type(one, *dtypes)) if type(one) in (int, float) else one
            for one in inputs
        )
    return tuple(_apply(_flat, one) for one in inputs)


def _flat(array: Any) -> Any:
    if isinstance(array, np.matrix):  # which would keep two axes
        return np.ravel(array)
    needs_copy = type(array) is DeviceArray and not array.is_c_ordered
    return (concatenate([array], order="C") if needs_copy else array).reshape(-1)


def _apply(function: Callable[[Any], Any], array: Any) -> Any:
    """`function` of an input as an array or a tensor, quantised as the input is."""
    if isinstance(array, Quantized):
        return Quantized(function(array.values), array.quant)
    # Such as Dask's arrays, which NumPy's functions leave to their own library.
    is_own = hasattr(array, "__array_function__")
    return function(array if is_own else as_array(array, "an input"))


def _with_axes(inputs: tuple[Any, ...], lifts: dict[int, tuple[Any, ...]]) -> tuple[Any, ...]:
    """The inputs, those whose rank is in `lifts` indexed so as to gain axes."""

    if min([getattr(one, "ndim", 0) for one in inputs]) > max(lifts):
        return inputs

    def lifted(array: Any) -> Any:
        return array[lifts[array.ndim]] if array.ndim in lifts else array

    return tuple(
        [lifted(one) if type(one) is np.ndarray else _apply(lifted, one) for one in inputs]
    )


def _join_lifted(
    arrays: Any, axis: int, lifts: dict[int, tuple[Any, ...]], options: dict[str, Any]
) -> Any:
    # Inputs of rank `short` lack only `axis`, so stacking them spares a view of each.
    inputs, short = as_inputs(arrays), max(lifts)
    if not options and (rank := getattr(inputs[0], "ndim", 0)) >= short:
        result = dense.try_join(inputs, axis, rank == short, None)
        if result is not None:
            return result
    is_few = type(inputs[0]) is np.ndarray and len(inputs) <= tiny.MOST_INPUTS  # np.stack is slow
    if not is_few and {getattr(one, "ndim", -1) for one in inputs} == {short}:
        return stack(inputs, axis, **options)
    return concatenate(_with_axes(inputs, lifts), axis, **options)
