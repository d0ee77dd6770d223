"""Batches from samples, for PyTorch's DataLoader."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from abut.interop.host import as_numpy, as_tensor, is_plain_tensor, is_tensor
from abut.ir.dtypes import loaded_torch, numpy_dtype, torch_dtype
from abut.ir.errors import DTypeError, ShapeError
from abut.ir.spec import Spec
from abut.joins import direct, functions, tiny
from abut.joins.dispatch import as_inputs, join
from abut.joins.request import Request


def collate(
    samples: Sequence[Any], *, pad: str | None = None, fill: Any = 0, dtype: Any = None
) -> Any:
    """Does what PyTorch's default `collate_fn` does, and pads and casts arrays on the way.

    `pad`, `fill` and `dtype` are as in `stack`, but any cast is allowed, as by `Tensor.to`.
    Numbers, such as labels, keep their types. In a program that has not imported PyTorch, the
    batches are NumPy arrays.
    """
    return _collate(samples, functions.axis_request("stack", 0, dtype, "unsafe", "C", pad, fill))


def _collate(samples: Sequence[Any], request: Request) -> Any:
    inputs = as_inputs(samples)
    first = inputs[0]
    if is_tensor(first) or isinstance(first, np.ndarray):
        is_number = first.ndim == 0
        return _stack(
            inputs, request._replace(dtype=None, pad=None, fill=None) if is_number else request
        )
    if isinstance(first, str | bytes):
        return samples
    if isinstance(first, np.bool_ | np.number | int | float):
        return _numbers(inputs)

    if isinstance(first, Mapping):
        fields = {key: _collate([one[key] for one in inputs], request) for key in first}
        return _rebuilt(first, fields, fields)
    if not isinstance(first, Sequence):
        raise DTypeError(
            f"sample 0 holds a {type(first).__name__}; "
            "expected arrays, tensors, numbers or strings, in sequences or mappings"
        )
    for index, one in enumerate(inputs):
        if len(one) != len(first):
            raise ShapeError(f"sample {index} has {len(one)} items; expected {len(first)}")
    items = [_collate(column, request) for column in zip(*inputs, strict=True)]
    if isinstance(first, tuple):
        return type(first)(*items) if hasattr(first, "_fields") else items
    return _rebuilt(first, items, dict(enumerate(items)))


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


def _numbers(inputs: tuple[Any, ...]) -> Any:
    torch = loaded_torch()
    if torch is None:
        return np.array(inputs)
    if len(set(map(type, inputs))) == 1:
        return as_tensor(np.array(inputs))  # several times as fast
    return torch.tensor(inputs, dtype=torch.float64 if isinstance(inputs[0], float) else None)


def _stack(inputs: tuple[Any, ...], request: Request) -> Any:
    torch, first = loaded_torch(), inputs[0]
    if torch is None:
        return join(request, inputs, None)
    tensors = is_tensor(first)
    if not tensors:
        if len({getattr(one, "dtype", None) for one in inputs}) > 1:
            return _stack(tuple(map(torch.as_tensor, inputs)), request)  # for PyTorch's promotion
        torch_dtype(first.dtype)  # refuses strings and objects before any work is done
    if torch.utils.data.get_worker_info() is not None and (not tensors or is_plain_tensor(first)):
        return _stack_in_worker(inputs, request, tensors)
    if not tensors:
        return as_tensor(np.asarray(join(request, inputs, None)))
    batch = tiny.try_join(inputs, 0, True) if request.is_copy else None
    return join(request, inputs, None) if batch is None else batch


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
    storage = torch.UntypedStorage._new_shared(spec.nbytes)
    return torch.empty(0, dtype=torch_dtype(spec.dtype)).set_(storage, 0, spec.shape)
