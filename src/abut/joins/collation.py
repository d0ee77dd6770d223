"""Batches from samples, for PyTorch's DataLoader."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from abut.interop import casts
from abut.interop.host import as_numpy, is_plain_tensor, is_tensor
from abut.interop.storage import as_result, borrowed
from abut.ir import originals
from abut.ir.dtypes import DType, loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import DTypeError, ShapeError, TensorShapeError
from abut.ir.spec import Array, Spec
from abut.joins import fallback, fast
from abut.joins.dispatch import MOST_TINY_INPUTS, join_request, join_without_options
from abut.joins.fields import Field, FieldOptions
from abut.joins.inputs import as_inputs
from abut.joins.request import Request, promoted, resolve_arrays

_NUMBERS = (np.bool_, np.number, int, float)
_NO_OPTIONS = FieldOptions(None, 0, None, None)


def collate(
    samples: Sequence[Any],
    *,
    pad: str | None = None,
    fill: Any = 0,
    dtype: Any = None,
    multiple: Any = None,
) -> Any:
    """Does what PyTorch's default `collate_fn` does, and pads and casts arrays on the way.

    Args:
        pad, fill: As in `stack`. With `pad`, a list of numbers counts as an array.
        dtype: Any cast is allowed that changes no integer.
        multiple: What to pad the first axis to a multiple of; or such a number for each axis.

    The last three may be dictionaries by field. Otherwise numbers, such as labels, keep their
    types. In a program that has not imported PyTorch, the batches are NumPy arrays.
    """
    if pad is None and dtype is None and multiple is None:
        return _collate(samples, _NO_OPTIONS, ())
    batch = _collate(samples, options := FieldOptions(pad, fill, dtype, multiple), ())
    options.check_all_used()
    return batch


def _collate(samples: Sequence[Any], options: FieldOptions, field: Field) -> Any:
    inputs = as_inputs(samples)
    first = inputs[0]
    options.mark_used(field)
    if (registered := _registered(first)) is not None:
        return registered(samples)
    if is_tensor(first) or isinstance(first, np.ndarray):
        return _stack(inputs, options.request(field, has_axes=first.ndim > 0), field)
    if isinstance(first, _NUMBERS):
        return _cast(_numbers(inputs, field), options.request(field, has_axes=False), field)
    if isinstance(first, str | bytes):
        return samples
    if options.pad is not None and (arrays := _as_arrays(inputs, field)):
        return _stack(arrays, options.request(field, has_axes=True), field)

    if isinstance(first, Mapping):
        fields = {
            key: _collate([one[key] for one in inputs], options, (*field, key)) for key in first
        }
        return _rebuilt(first, fields, fields)
    if not isinstance(first, Sequence):
        raise DTypeError(
            f"{_name(0, field)} holds a {type(first).__name__}; "
            "expected arrays, tensors, numbers or strings, in sequences or mappings"
        )
    for index, one in enumerate(inputs):
        if len(one) != len(first):
            raise TensorShapeError(
                f"{_name(index, field)} has {len(one)} items; expected {len(first)}"
            )
    columns = enumerate(zip(*inputs, strict=True))
    items = [_collate(column, options, (*field, index)) for index, column in columns]
    if isinstance(first, tuple):
        return type(first)(*items) if hasattr(first, "_fields") else items
    return _rebuilt(first, items, dict(enumerate(items)))


def _registered(value: Any) -> Callable[[Any], Any] | None:
    """What the program has put in PyTorch's `default_collate_fn_map` for such a value."""
    if (torch := loaded_torch()) is None:
        return None
    table = (module := torch.utils.data._utils.collate).default_collate_fn_map
    function = table.get(type(value))
    function = function or next((x for kind, x in table.items() if isinstance(value, kind)), None)
    if function is None or getattr(function, "__module__", None) == module.__name__:
        return None
    return lambda samples: function(samples, collate_fn_map=table)


def _as_arrays(inputs: tuple[Any, ...], field: Field) -> tuple[Array, ...]:
    """Lists of numbers, or of such lists, as arrays. Nothing for anything else."""
    if not all(isinstance(one, list) for one in inputs):
        return ()
    leaves = [one[0] for one in inputs if one]
    while leaves and all(isinstance(one, list) for one in leaves):
        leaves = [one[0] for one in leaves if one]
    if not all(isinstance(one, _NUMBERS) for one in leaves):
        return ()
    arrays = []
    for index, one in enumerate(inputs):
        try:
            arrays.append(array := np.array(one))
        except ValueError:
            if all(isinstance(item, list) for item in one):
                raise ShapeError(f"{_name(index, field)} has rows of several lengths") from None
            return ()
        if array.dtype.kind in "SU" or (
            array.dtype.hasobject and not all(isinstance(x, _NUMBERS) for x in array.flat)
        ):
            return ()
        if array.dtype.kind not in "bi" and array.size:  # an integer may have been rounded
            numbers = tuple(np.array(one, object).flat)
            arrays[-1] = as_numpy(_numbers(numbers, field, index)).reshape(array.shape)
    full = [array for array in arrays if array.size] or [np.zeros(1, np.int64)]
    return tuple(x if x.size else full[0][:0] for x in arrays)


def _cast(batch: Any, request: Request, field: Field) -> Any:
    """Numbers, if their field has a type of its own."""
    return batch if request.dtype is None else _stack(tuple(batch), request, field)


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


def _numbers(inputs: tuple[Any, ...], field: Field, sample: int | None = None) -> Any:
    """One from each sample, or all from one `sample`."""
    torch, kinds = loaded_torch(), set(map(type, inputs))
    if len(kinds) == 1:
        with contextlib.suppress(OverflowError):
            # Left to itself, NumPy makes floats or objects of integers that int64 cannot hold.
            are_integers = isinstance(inputs[0], int) and kinds != {bool}
            array = np.array(inputs, np.int64 if are_integers else None)
            return array if torch is None else as_result(array)  # several times as fast
    integers = {index: int(x) for index, x in enumerate(inputs) if isinstance(x, int | np.integer)}
    for index, value in integers.items():
        if not -(1 << 63) <= value < 1 << 63:
            raise _changed_integer(index if sample is None else sample, field, value, "int64")
    if torch is None:
        batch: Any = np.array(inputs)
    else:
        batch = torch.tensor(inputs, dtype=torch.float64 if isinstance(inputs[0], float) else None)
    stored = batch.tolist()
    for index, value in integers.items():
        if stored[index] != value:
            raise _changed_integer(
                index if sample is None else sample, field, value, numpy_dtype(batch.dtype)
            )
    return batch


def _stack(inputs: tuple[Any, ...], request: Request, field: Field) -> Any:
    torch, first = loaded_torch(), inputs[0]
    is_torch = is_tensor(first)
    in_worker = torch is not None and torch.utils.data.get_worker_info() is not None
    # Most batches need no look at each sample from here: this takes only those of one type.
    if not in_worker and len(inputs) > MOST_TINY_INPUTS:
        batch = fast.try_request(request, inputs, None)
        if batch is not None:
            return batch if is_torch or torch is None else as_result(batch)
    try:
        types = {one.dtype for one in inputs}
    except AttributeError:  # such as lists among arrays
        convert = np.asanyarray if torch is None else torch.as_tensor
        return _stack(tuple(map(convert, inputs)), request, field)
    if torch is not None and not is_torch:
        if len(types) > 1:  # for PyTorch's promotion
            return _stack(tuple(map(torch.as_tensor, inputs)), request, field)
        torch_dtype(first.dtype)  # refuses strings and objects before any work is done
    if len(types) > 1 or request.dtype is not None:
        _check_integers(inputs, types, request.dtype, field)
    if torch is None:
        return join_request(request, inputs, None)
    if in_worker and (not is_torch or is_plain_tensor(first)):
        return _stack_in_worker(inputs, request, is_torch)
    if not is_torch:
        return as_result(np.asarray(join_request(request, inputs, None)))
    return (
        join_without_options(inputs, 0, True, None)
        if request.is_copy
        else join_request(request, inputs, None)
    )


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
        return as_numpy(originals.of_torch().cat([one.reshape(-1) for one in arrays]).cpu())
    return originals.concatenate(arrays, None)


def _stack_in_worker(inputs: tuple[Any, ...], request: Request, is_torch: bool) -> Any:
    """On one thread, straight into the shared memory through which a batch leaves its worker.

    Workers start anew at each epoch, and their time goes into getting those pages, so loading the
    compiler would not repay.
    """
    first = inputs[0]
    if request.is_copy and len({(one.shape, one.dtype) for one in inputs}) == 1:
        batch = _shared_tensor(Spec((len(inputs), *first.shape), numpy_dtype(first.dtype)))
        if is_torch:
            return originals.of_torch().stack(inputs, out=batch)
        originals.stack(inputs, out=borrowed(batch))
    else:
        batch = _shared_tensor(resolve_arrays(request, inputs, None).output)
        fallback.join(request._replace(dtype=None), inputs, batch if is_torch else borrowed(batch))
    return batch


def _shared_tensor(spec: Spec) -> Any:
    torch = loaded_torch()
    try:
        storage = torch.UntypedStorage._new_shared(spec.nbytes)
    except (AttributeError, TypeError):  # the public way copies the empty storage
        storage = torch.UntypedStorage(spec.nbytes, device="cpu").share_memory_()
    return torch.empty(0, dtype=torch_dtype(spec.dtype), device="cpu").set_(storage, 0, spec.shape)
