"""Sends a join to a GPU, if that is where its arrays are or where the caller wants it done."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from abut.backends import registry
from abut.interop.device import DeviceArray, Library, own_library
from abut.interop.host import are_plain_tensors, as_bare, is_plain_tensor, is_tensor
from abut.interop.libraries import is_on_device, is_pyopencl, library_of
from abut.interop.storage import as_result, borrowed
from abut.ir.errors import DeviceError, UnsupportedError
from abut.ir.spec import Array
from abut.joins import resident
from abut.joins.fallback import bare_inputs, check_cast_values
from abut.joins.quantized import Quantized, with_quant
from abut.joins.request import Request, has_odd_strides, resolve_arrays, spec_of


def to_device(array: Any, device: str | Sequence[str]) -> Any:
    """A copy of an array on a GPU, as a `DeviceArray`. A `Quantized` array keeps its parameters.

    Joins of such arrays run there and do not wait. One that is there already is returned as it is.
    """
    if isinstance(array, Quantized):
        return Quantized(to_device(array.values, device), array.quant)
    if (name := registry.choose(device)[0].name) == "cpu":
        raise DeviceError(f"device is {device!r}; expected a GPU")
    library = own_library(registry.open_gpu(name))
    if (owner := library_of(array)) is library:
        return array
    values = as_bare(array, "the array") if owner is None else owner.adopt(array).numpy()
    resident.check_types(values.dtype)
    return library.upload([values])[0]


def try_join(request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    """Where the first input is on a GPU. None leaves the inputs to be adapted, or to PyTorch."""
    if (library := _reachable_library(inputs[0])) is None:
        return None
    name = library.backend.name  # for a pyopencl array, only the kind is known
    if request.device and not any(name in (one, one.partition(":")[0]) for one in request.device):
        raise DeviceError(f"device is {' or '.join(request.device)}, but input 0 is {library}")
    return resident.try_join(library, request, inputs, out)


def _reachable_library(array: Any) -> Library | None:
    """None, with a warning, for a CUDA array where abut's own CUDA back end is missing."""
    try:
        return library_of(array)
    except DeviceError as error:
        if is_pyopencl(array) or "cuda" not in registry.missing_devices():
            raise
        warnings.warn(
            f"{error}; until then, CUDA arrays are joined by their own library", stacklevel=1
        )
        return None


def check_on_host(inputs: tuple[Any, ...], out: Any, array_types: set[type]) -> None:
    """Raises if the first input is on the host and another array is not."""
    if is_on_device(inputs[0]):
        return
    may_have_cuda = is_tensor(inputs[0]) and sys.modules["torch"].cuda.is_initialized()
    suspects = enumerate(inputs) if len(array_types) > 1 or may_have_cuda else ()
    for index, array in [*suspects, (None, out)]:
        if is_on_device(array):
            name = "out" if index is None else f"input {index}"
            raise DeviceError(f"{name} is {library_of(array)}; expected the host, as for input 0")


def split(request: Request, whole: Any, views: Sequence[Any]) -> list[Any]:
    """Dense copies of the `views`: in one launch, if together they make up the `whole`."""
    library = _reachable_library(whole)
    if library is None or (is_tensor(whole) and not is_plain_tensor(whole, "cuda")):
        return [view.clone() if is_tensor(view) else view.copy() for view in views]
    parts = list(map(library.empty_like, views))
    is_tiled = parts and sum(math.prod(view.shape) for view in views) == math.prod(whole.shape)
    if not is_tiled or resident.try_join(library, request, parts, whole) is None:
        library.before_use([whole])
        for view, part in zip(views, parts, strict=True):
            resident.copy(library, library.adopt(view), part)
        library.after_writing(parts)
    return parts


def join_by_upload(
    request: Request, inputs: tuple[Any, ...], out: Any, names: Sequence[str]
) -> Any:
    """On the first of the devices that can do it. None if that is the CPU."""
    *preferred, last = names
    for name in preferred:
        try:
            return _round_trip(name, request, inputs, out)
        except (DeviceError, UnsupportedError):
            continue
    return _round_trip(last, request, inputs, out)


def _round_trip(name: str, request: Request, inputs: tuple[Any, ...], out: Any) -> Any:
    if name == "cpu":
        return None
    if is_tensor(inputs[0]) and not are_plain_tensors(inputs, out):
        raise UnsupportedError(f"an input needs PyTorch to see the join, which {name} would hide")
    # The rules see the arrays as the caller has them, and nothing is sent if they object.
    is_torch = is_tensor(inputs[0])
    arrays = list(map(borrowed, inputs)) if is_torch else bare_inputs(inputs)
    join = resolve_arrays(request, inputs if is_torch else arrays, spec_of(out))
    if is_torch and out is None and has_odd_strides(request, join):
        return None
    output, library = join.output, own_library(registry.open_gpu(name))
    resident.check_types(output.dtype, *join.headers.dtypes)
    if not is_torch:
        check_cast_values(join, request, arrays)
    whole: DeviceArray = library.empty(output.shape, output.dtype, join.strides)
    settled = request._replace(dtype=None, casting="unsafe", quant=output.quant, device=())
    resident.try_join(library, settled, library.upload(arrays), whole)
    values: Array = whole.numpy()
    if out is not None:
        (borrowed(out) if is_torch else out)[...] = values
    result = out if out is not None else as_result(values) if is_torch else values
    return with_quant(result, output.quant)
