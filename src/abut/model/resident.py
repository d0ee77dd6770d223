"""Inputs that are on a GPU, and results that stay there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from abut.interop.device import DeviceArray, Library
from abut.interop.libraries import check_owned, library_of
from abut.ir.errors import DeviceError
from abut.ir.network import Value
from abut.joins import functions
from abut.joins.resident import copy
from abut.model.results import check_target
from abut.model.runner import Runner


def as_input(runner: Runner, name: str, array: Any) -> DeviceArray:
    """An array on the model's device. It is copied unless it is C-ordered and word-aligned."""
    library = library_of(array)
    backends = [device.backend for device in runner.devices]
    if library is None or library.backend not in backends:
        raise DeviceError(f"input {name!r} is {library}, but the model is on {backends[0].name}")
    adopted = library.adopt(array)
    if adopted.is_c_ordered and adopted.offset % 4 == 0:
        return adopted
    return library.adopt(copy(library, adopted))


def library_for(values: Mapping[Value, Any], out: Mapping[str, Any]) -> Library | None:
    """The library of the inputs that are on a device, or None if all are on the host."""
    given = {f"input {x.name!r}": one for x, one in values.items() if type(one) is DeviceArray}
    if not given:
        return None
    first, library = next((name, array.library) for name, array in given.items())
    check_owned(library, given | {f"out[{name!r}]": one for name, one in out.items()}, first)
    return library


def device_results(
    library: Library,
    outputs: Mapping[str, Value],
    values: Mapping[Value, Any],
    unshared: set[Value],
    out: Mapping[str, Any],
) -> dict[str, Any]:
    """Gives each output as an array of `library` that nothing else holds."""
    results = {}
    for name, value in outputs.items():
        result = values.get(value, value.constant)
        if isinstance(result, np.ndarray) and not result.dtype.hasobject:
            (result,) = library.upload([np.array(result, order="C")])
        elif isinstance(result, DeviceArray) and value in unshared and result.is_c_ordered:
            result = result if type(library) is Library else result.owner
        elif isinstance(result, DeviceArray):
            result = copy(library, result)
        results[name] = result
        unshared.discard(value)
    for name, target in out.items():
        check_target(name, library.adopt(target), library.adopt(results[name]))
    for name, target in out.items():
        result = results[name]  # the join also tells autograd of the write
        results[name] = functions.assemble([result], [(0,) * result.ndim], target)
    return results
