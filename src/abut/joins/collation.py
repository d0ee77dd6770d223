"""Batches from samples, for PyTorch's DataLoader."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, TypeAlias

import numpy as np

from abut.interop import casts
from abut.interop.host import as_numpy, as_tensor, is_plain_tensor, is_tensor
from abut.ir.dtypes import DType, loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import DTypeError, ShapeError
from abut.ir.spec import Array, Spec
from abut.joins import dense, direct, functions, tiny
from abut.joins.dispatch import as_inputs, join
from abut.joins.request import Request, promoted

_NUMBERS = (np.bool_, np.number, int, float)
_PLAIN = Request("stack", casting="unsafe", order="C")

Field: TypeAlias = tuple[Any, ...]  # the keys and indices that lead from a sample to a value


def collate(
    samples: Sequence[Any], *, pad: str | None = None, fill: Any = 0, dtype: Any = None
) -> Any:
    """Does what PyTorch's default `collate_fn` does, and pads and casts arrays on the way.

    `pad`, `fill` and `dtype` are as in `stack`, but any cast is allowed that changes no integer.
    Numbers, such as labels, keep their types. In a program that has not imported PyTorch, the
    batches are NumPy arrays.
    """
    if pad is None and dtype is None:
        return _collate(samples, _PLAIN, ())
    request = functions.axis_request("stack", 0, dtype, "unsafe", "C", pad, fill)
    return _collate(samples, request, ())


def _collate(samples: Sequence[Any], request: Request, field: Field) -> Any:
    inputs = as_inputs(samples)
    first = inputs[0]
    if is_tensor(first) or isinstance(first, np.ndarray):
        if first.ndim == 0:
            request = request._replace(dtype=None, pad=None, fill=None)
        return _stack(inputs, request, field)
    if isinstance(first, _NUMBERS):
        return _numbers(inputs, field)
    if isinstance(first, str | bytes):
        return samples

    if isinstance(first, Mapping):
        fields = {
            key: _collate([one[key] for one in inputs], request, (*field, key)) for key in first
        }
        return _rebuilt(first, fields, fields)
    if not isinstance(first, Sequence):
        raise DTypeError(
            f"{_name(0, field)} holds a {type(first).__name__}; "
            "expected arrays, tensors, numbers or strings, in sequences or mappings"
        )
    for index, one in enumerate(inputs):
        if len(one) != len(first):
            raise ShapeError(f"{_name(index, field)} has {len(one)} items; expected {len(first)}")
    columns = enumerate(zip(*inputs, strict=True))
    items = [_collate(column, request, (*field, index)) for index, column in columns]
    if isinstance(first, tuple):
        return type(first)(*items) if hasattr(first, "_fields") else items
    return _rebuilt(first, items, dict(enumerate(items)))


def _name(index: int, field: Field) -> str:
    keys = "".join(f"[{key!r}]" for key in field)
    return f"field {keys} of sample {index}" if field else f"sample {index}"


def _changed_integer(index: int, field: Field, value: Any, dtype: Any) -> DTypeError:
    return DTypeError(
        f"{_name(index, field)} holds {value}, which {dtype} cannot; "
        "expected a type that holds each integer exactly"
    )


def _rebuilt(example: Any, plain: Any, entries: dict[Any, Any]) -> Any:
    """A container like `example` that holds `entries`, or `plain` if its type cannot make one."""
    with contextlib.suppress(TypeError):
        if not isinstance(example, MutableMapping | MutableSequence):
            return type(example)(plain)
        container = copy.copy(example)
        for key, value in entries.items():
            container[key] = value
        return container
    return plain


def _numbers(inputs: tuple[Any, ...], field: Field) -> Any:
    torch, kinds = loaded_torch(), set(map(type, inputs))
    if len(kinds) == 1:
        with contextlib.suppress(OverflowError):
            # Left to itself, NumPy makes floats or objects of integers that int64 cannot hold.
            are_integers = isinstance(inputs[0], int) and kinds != {bool}
            array = np.array(inputs, np.int64 if are_integers else None)
            return array if torch is None else as_tensor(array)  # several times as fast
    integers = {index: int(x) for index, x in enumerate(inputs) if isinstance(x, int | np.integer)}
    for index, value in integers.items():
        if not -(1 << 63) <= value < 1 << 63:
            raise _changed_integer(index, field, value, "int64")
    if torch is None:
        batch: Any = np.array(inputs)
    else:
        batch = torch.tensor(inputs, dtype=torch.float64 if isinstance(inputs[0], float) else None)
    stored = batch.tolist()
    for index, value in integers.items():
        if stored[index] != value:
            raise _changed_integer(index, field, value, numpy_dtype(batch.dtype))
    return batch


def _stack(inputs: tuple[Any, ...], request: Request, field: Field) -> Any:
    torch, first = loaded_torch(), inputs[0]
    tensors = is_tensor(first)
    in_worker = torch is not None and torch.utils.data.get_worker_info() is not None
    # Most batches need no look at each sample from here: this takes only those of one type.
    if not in_worker and len(inputs) > tiny.MOST_INPUTS:
        batch = dense.try_request(request, inputs, None)
        if batch is not None:
            return batch if tensors or torch is None else as_tensor(batch)
    try:
        types = {one.dtype for one in inputs}
    except AttributeError:  # such as lists among arrays
        convert = np.asanyarray if torch is None else torch.as_tensor
        return _stack(tuple(map(convert, inputs)), request, field)
    if torch is not None and not tensors:
        if len(types) > 1:  # for PyTorch's promotion
            return _stack(tuple(map(torch.as_tensor, inputs)), request, field)
        torch_dtype(first.dtype)  # refuses strings and objects before any work is done
    if len(types) > 1 or request.dtype is not None:
        _check_integers(inputs, types, request.dtype, field)
    if torch is None:
        return join(request, inputs, None)
    if in_worker and (not tensors or is_plain_tensor(first)):
        return _stack_in_worker(inputs, request, tensors)
    if not tensors:
        return as_tensor(np.asarray(join(request, inputs, None)))
    batch = tiny.try_join(inputs, 0, True) if request.is_copy else None
    return join(request, inputs, None) if batch is None else batch


def _check_integers(
    inputs: tuple[Any, ...], types: set[Any], dtype: DType | None, field: Field
) -> None:
    """Raises if the cast to `dtype`, or else to the inputs' common type, would change one."""
    sources = {given: numpy_dtype(given) for given in types}
    if dtype is None:
        dtype = promoted(list(sources.values()), is_tensor(inputs[0]))
    for given, source in sources.items():
        if not casts.may_change_integers(source, dtype):
            continue
        chosen = [(index, one) for index, one in enumerate(inputs) if one.dtype == given]
        # Together, since a look at each costs more than its copy does.
        if casts.first_changed(_flat_values([one for _, one in chosen]), dtype) is not None:
            for index, one in chosen:
                values = _flat_values([one])
                if (position := casts.first_changed(values, dtype)) is not None:
                    raise _changed_integer(index, field, values[position], dtype)


def _flat_values(arrays: Sequence[Any]) -> Array:
    if is_tensor(arrays[0]):
        return as_numpy(loaded_torch().cat([one.reshape(-1) for one in arrays]).cpu())
    return np.concatenate(arrays, None)


def _stack_in_worker(inputs: tuple[Any, ...], request: Request, tensors: bool) -> Any:
    """On one thread, straight into the shared memory through which a batch leaves its worker.

    Workers start anew at each epoch, and their time goes into getting those pages, so loading the
    compiler would not repay.
    """
    first = inputs[0]
    if request.is_copy and len({(one.shape, one.dtype) for one in inputs}) == 1:
        batch = _shared_tensor(Spec((len(inputs), *first.shape), numpy_dtype(first.dtype)))
        if tensors:
            return loaded_torch().stack(inputs, out=batch)
        np.stack(inputs, out=as_numpy(batch))
    else:
        batch = _shared_tensor(direct.resolve_arrays(request, inputs, None).output)
        direct.join(request._replace(dtype=None), inputs, batch if tensors else as_numpy(batch))
    return batch


def _shared_tensor(spec: Spec) -> Any:
    torch = loaded_torch()
    try:
        storage = torch.UntypedStorage._new_shared(spec.nbytes)
    except (AttributeError, TypeError):  # the public way copies the empty storage
        storage = torch.UntypedStorage(spec.nbytes, device="cpu").share_memory_()
    return torch.empty(0, dtype=torch_dtype(spec.dtype), device="cpu").set_(storage, 0, spec.shape)
