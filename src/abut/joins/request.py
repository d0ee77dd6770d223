"""What a caller asks for, and the join that it comes to for given inputs. No data is touched."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from abut.interop.headers import Headers
from abut.interop.host import is_tensor
from abut.ir import joining, originals
from abut.ir.dtypes import (
    DType,
    is_number,
    is_real,
    loaded_torch,
    numpy_dtype,
    torch_dtype,
    without_metadata,
)
from abut.ir.errors import ArgumentError, DTypeError, Error, ShapeError
from abut.ir.spec import FLOAT32, Array, Quant, Shape, Spec
from abut.ir.view import dense_strides
from abut.joins.orders import shared_order, torch_order
from abut.joins.quantized import quantized_output

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


@dataclass(frozen=True)
class Fill:
    """A border's value. It compares by its text, so that -0.0 is not 0 and NaN is NaN."""

    value: Any = field(compare=False)
    text: str

    @staticmethod
    def of(value: Any) -> Fill:
        if not isinstance(value, int | float):
            if np.ndim(value):
                raise ArgumentError(f"fill has shape {np.shape(value)}; expected one number")
            # As a Python object, a date or a duration may be a bare number, without its unit.
            is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m")
            value = value.item() if hasattr(value, "item") and not is_time else value
        return Fill(value, repr(value))


@dataclass(frozen=True, eq=False)
class Expected:
    """The only inputs and output that a plan takes."""

    headers: Headers
    quants: tuple[Quant | None, ...]
    output: Spec


class Request(NamedTuple):
    """The options of a join. With the inputs' headers, it is the key to a compiled program."""

    kind: str  # "concatenate", "stack" or "assemble"
    axis: int = 0
    dtype: DType | None = None
    casting: Casting = "same_kind"
    order: str | None = None  # by default "K" for arrays, and PyTorch's own for tensors
    pad: str | None = None
    fill: Fill | None = None
    quant: Quant | None = None
    multiples: Shape = ()  # of a padded stack's extents
    origins: tuple[Shape, ...] = ()
    shape: Shape | None = None
    quants: tuple[Quant | None, ...] = ()  # of the inputs, if any is quantized
    expected: Expected | None = None
    splits: bool = False  # the data flows backwards, from the whole to the parts
    device: tuple[str, ...] = ()  # those to try, in order, if the caller has named any

    @property
    def stacks(self) -> bool:
        return self.kind == "stack"

    @property
    def is_numpy_call(self) -> bool:
        """Whether NumPy has a function for it."""
        special = self.pad is not None or self.quant or self.quants or self.expected
        return self.kind != "assemble" and not special

    @property
    def is_copy(self) -> bool:
        """Whether it only joins, when the inputs have one type."""
        return self.is_numpy_call and self.dtype is None and not self.splits

    def input_quants(self, count: int) -> Sequence[Quant | None]:
        return self.quants or (None,) * count

    def into(self, quant: Quant) -> Request:
        """For an `out` that has those parameters."""
        if self.quant not in (None, quant):
            raise DTypeError(f"out has {quant}; expected {self.quant}")
        return self._replace(quant=quant)


default_request = functools.lru_cache(maxsize=256)(Request)


class ResolvedJoin(NamedTuple):
    output: Spec
    layout: joining.Layout
    headers: Headers  # of the inputs, with the output's rank
    order: Sequence[int] | None  # of the output's axes in memory, slowest first; None for C
    fill: Array | None  # as the output stores it

    @property
    def strides(self) -> Shape:
        """Of a new output."""
        return dense_strides(self.output.shape, self.output.dtype.itemsize, self.order)


def resolve(
    request: Request, headers: Headers, out: Spec | None, is_torch: bool = False
) -> ResolvedJoin:
    """Checks the request, the inputs and `out` against one another, and describes the output."""
    if request.expected is not None:
        _check_expected(request.expected, headers, request.quants, out)
    elif out is not None and request.dtype is not None:
        raise DTypeError("both out and dtype are given; expected at most one of them")

    layout, given = _layout(request, headers.shapes), headers
    if request.stacks:
        strides = joining.with_column(headers.strides, request.axis % len(layout.shape), 0)
        headers = headers._replace(shapes=layout.inputs.shapes, strides=strides)
    if out is not None and out.shape != layout.shape:
        raise ShapeError(f"out has shape {out.shape}; expected {layout.shape}")

    dtype, quant = request.dtype if out is None else out.dtype, request.quant
    if request.quants or quant is not None:
        dtypes = [headers.dtypes[number] for number in headers.dtype_indices.tolist()]
        inputs = list(zip(dtypes, request.input_quants(len(dtypes)), strict=True))
        dtype, quant = quantized_output(inputs, dtype, quant)
    else:
        if dtype is None:
            dtype = promoted(headers.dtypes, is_torch)
            # NumPy keeps the metadata of a lone input only, but equal types are listed once.
            if dtype.metadata and is_number(dtype) and len(headers.dtype_indices) > 1:
                dtype = without_metadata(dtype)
        elif dtype.kind in "SUMm" and out is None:
            dtype = _with_length_or_unit(dtype, headers.dtypes)
        _check_casts(headers, dtype, request.casting, is_torch)
    fill = None if request.fill is None else stored_fill(request.fill.value, dtype, quant)
    order = None
    if request.order is None and is_torch:
        sizes = np.array([one.itemsize for one in given.dtypes])[given.dtype_indices, None]
        new_axis = request.axis % len(layout.shape) if request.stacks else None
        order = torch_order(given.shapes, given.strides // sizes, new_axis)
    elif request.order != "C":
        order = shared_order(headers.shapes, headers.strides)
    return ResolvedJoin(Spec(layout.shape, dtype, quant), layout, headers, order, fill)


def regions(join: ResolvedJoin, request: Request) -> list[tuple[Any, ...]]:
    """For each input, the index that gives its part of the output, in the input's own shape."""
    origins, shapes = join.layout.inputs
    bounds = zip(origins.T.tolist(), (origins + shapes).T.tolist(), strict=True)
    indices: list[Any] = [map(slice, starts, stops) for starts, stops in bounds]
    if request.stacks:
        indices[request.axis] = range(len(origins))
    return list(zip(*indices, [...] * len(origins), strict=True))


def _layout(request: Request, shapes: Array) -> joining.Layout:
    if request.kind == "assemble":
        gaps = request.fill is not None
        return joining.assembly(shapes, request.origins, request.shape, allow_gaps=gaps)
    if request.stacks:
        return joining.stacking(shapes, request.axis, request.pad, request.multiples)
    return joining.concatenation(shapes, request.axis, request.pad)


def _check_expected(
    expected: Expected, headers: Headers, quants: tuple[Quant | None, ...], out: Spec | None
) -> None:
    planned, count = expected.headers, len(headers.shapes)
    if count != len(planned.shapes):
        raise ShapeError(f"there are {count} inputs; the plan expects {len(planned.shapes)}")
    dtypes = [
        np.array(one.dtypes, object)[one.dtype_indices].tolist() for one in (headers, planned)
    ]
    _compare(ShapeError, "shape", headers.shapes.tolist(), planned.shapes.tolist())
    _compare(DTypeError, "type", *dtypes)
    _compare(DTypeError, "quant", quants or (None,) * count, expected.quants or (None,) * count)
    if out is not None and out.dtype != expected.output.dtype:
        raise DTypeError(f"out has type {out.dtype}; the plan expects {expected.output.dtype}")


def _compare(error: type[Error], noun: str, found: Sequence[Any], wanted: Sequence[Any]) -> None:
    if found != wanted:
        index = list(map(operator.ne, found, wanted)).index(True)
        raise error(f"input {index} has {noun} {found[index]}; the plan expects {wanted[index]}")


def promoted(dtypes: Sequence[DType], is_torch: bool) -> DType:
    try:
        if is_torch and len(dtypes) > 1:
            return numpy_dtype(
                functools.reduce(loaded_torch().promote_types, map(torch_dtype, dtypes))
            )
        return np.result_type(*dtypes)
    except (TypeError, RuntimeError) as error:
        found = " and ".join(map(str, dtypes))
        raise DTypeError(f"the inputs' types {found} have no common type") from error


def _with_length_or_unit(dtype: DType, sources: Sequence[DType]) -> DType:
    """With the length or the unit that NumPy chooses where a type such as `str` has none."""
    samples = [np.empty(0, source) for source in sources]
    try:
        return originals.concatenate(samples, dtype=dtype, casting="unsafe").dtype
    except TypeError as error:
        found = " and ".join(map(str, sources))
        raise DTypeError(f"the inputs' types {found} do not cast to {dtype}") from error


def _check_casts(headers: Headers, dtype: DType, casting: Casting, is_torch: bool) -> None:
    for number, source in enumerate(headers.dtypes):
        allowed = np.can_cast(source, dtype, casting)
        if not allowed and is_torch and casting == "same_kind":
            allowed = loaded_torch().can_cast(torch_dtype(source), torch_dtype(dtype))
        if not allowed:
            index = (headers.dtype_indices == number).argmax()
            raise DTypeError(
                f"input {index} has type {source}, which the rule {casting!r} does not cast to "
                f"{dtype}"
            )


def stored_fill(value: Any, dtype: DType, quant: Quant | None) -> Array:
    """A float may be rounded, as any value of the output is, but an integer has to be exact."""
    refusal = f"fill is {value!r}; expected a value that {dtype} can hold"
    if is_number(dtype) and not isinstance(value, numbers.Number):
        raise ArgumentError(refusal)
    try:
        with np.errstate(all="raise", under="ignore"):
            if quant is not None:
                refusal += f" under {quant}"
                value = round(np.float32(value) / np.float32(quant.scale)) + quant.zero_point
            stored = np.array(value, dtype)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentError(refusal) from error
    if not _is_stored_exactly(stored, value):
        raise ArgumentError(refusal)
    return stored


def _is_stored_exactly(stored: Array, value: Any) -> bool:
    kind = stored.dtype.kind
    if kind in "SU":
        return bool(stored == np.array(value, kind))
    if kind in "Mm":  # a bare number counts in the output's unit
        return isinstance(value, int) or bool(np.isnat(stored) or stored == np.array(value, kind))
    if kind in "biu" or (isinstance(value, int) and is_number(stored.dtype)):
        return bool(stored.item() == value)
    return not (is_real(stored.dtype) and np.isinf(stored) and abs(value) != np.inf)


def resolve_arrays(request: Request, arrays: Sequence[Any], out: Spec | None) -> ResolvedJoin:
    is_torch = is_tensor(arrays[0])
    headers = Headers.of_arrays(arrays if is_torch else list(map(_without_values, arrays)))
    return resolve(request, headers, out, is_torch)


def _without_values(array: Any) -> Array:
    """An array with its shape and type. Converting a lazy one would compute it, or read a file."""
    if isinstance(array, np.ndarray):
        return array
    if isinstance(getattr(array, "dtype", None), np.dtype) and hasattr(array, "shape"):
        return np.broadcast_to(np.empty((), array.dtype), array.shape)
    return np.asarray(array)


def spec_of(array: Any) -> Spec | None:
    return None if array is None else Spec(array.shape, numpy_dtype(array.dtype))


def has_odd_strides(request: Request, join: ResolvedJoin) -> bool:
    """Whether PyTorch has its own way with the strides of a result's empty or unit axes."""
    shape, is_view = join.output.shape, request.stacks and join.order is not None
    return request.is_copy and request.order is None and (0 in shape or (is_view and 1 in shape))


def cast_types(join: ResolvedJoin, request: Request) -> list[DType]:
    """Those that are cast as NumPy casts them. Quantizing has a rule for every value."""
    if join.output.quant is not None:
        return []
    return [*join.headers.dtypes, FLOAT32] if request.quants else join.headers.dtypes
