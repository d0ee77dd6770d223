"""Hands results over on the host. The caller's own arrays are checked before any is written to."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from abut.interop.device import DeviceArray
from abut.interop.host import as_numpy, as_tensor, is_tensor, like, mark_written
from abut.interop.libraries import check_writable, is_on_device
from abut.ir.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from abut.ir.network import Value
from abut.ir.spec import Array, Spec

if TYPE_CHECKING:
    from abut.model.signature import Signature


def named_targets(outputs: Collection[str], out: Any) -> Mapping[str, Any]:
    """`out` as a dictionary. Checks that each entry is a writable array for an output."""
    if not isinstance(out, (dict, Mapping)):  # a dict is told apart several times as fast
        if len(names := list(outputs)) != 1:
            raise DTypeError(f"out is a {type(out).__name__}; expected a dictionary by {names}")
        out = {names[0]: out}
    for name, array in out.items():
        if name not in outputs:
            raise ArgumentError(f"out has {name!r}; expected some of {list(outputs)}")
        is_own = type(array) is np.ndarray or is_tensor(array) or is_on_device(array)
        is_dlpack = not is_own and hasattr(array, "__dlpack__")
        check_writable(as_numpy(array) if is_dlpack else array, f"out[{name!r}]")
    return cast("Mapping[str, Any]", out)


def check_target(
    name: str, target: Array | DeviceArray, result: Array | DeviceArray | Spec
) -> None:
    if target.dtype != result.dtype:
        raise DTypeError(f"out[{name!r}] has dtype {target.dtype}; expected {result.dtype}")
    if target.shape != result.shape:
        raise ShapeError(f"out[{name!r}] has shape {target.shape}; expected {result.shape}")


def host_targets(out: Mapping[str, Any]) -> dict[str, Array]:
    """`out` as NumPy arrays."""
    for name, array in out.items():
        if type(array) is not np.ndarray and is_on_device(array):
            raise DeviceError(f"out[{name!r}] is on a GPU; expected the host, where the inputs are")
    return {name: as_numpy(array) for name, array in out.items()}


def write_in_place(
    signature: Signature, targets: Mapping[str, Array], values: dict[Value, Any]
) -> None:
    """Puts the targets that kernels can safely write themselves into `values`."""
    runner, outputs = signature.runner, signature.outputs
    # With one stage that checks no index, no error can come after the first write.
    if (
        len(runner.stages) == 1
        and (bound := runner.first_plan(values, False))
        and not bound.plan.checked
    ):
        specs = {one.value: Spec(one.shape, one.dtype) for one in bound.outputs}
        found = values | bound.plan.constants | specs
        for name, target in targets.items():
            check_target(name, target, found.get(outputs[name], outputs[name].constant))
        for name, target in targets.items():
            is_apart = not any(np.may_share_memory(target, array) for array in values.values())
            if outputs[name] in specs and target.flags.carray and is_apart:
                values.setdefault(outputs[name], target)


def host_results(
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Value],
    values: Mapping[Value, Any],
    unshared: set[Value],
    out: Mapping[str, Any],
    targets: Mapping[str, Array],
) -> dict[str, Any]:
    """Gives each output as an array of its own, or as a tensor if the first input is one."""
    results = {}
    for name, value in outputs.items():
        results[name] = (
            values[value] if value in unshared else _own(values.get(value, value.constant))
        )
        unshared.discard(value)
    if out:
        _write_targets(out, targets, results)
    if type(example := next(iter(inputs.values()), None)) is not np.ndarray:
        results = {
            name: like(x, example) if type(x) is np.ndarray else x for name, x in results.items()
        }
    results.update(out)
    return results


def _own(result: Any) -> Any:
    """A copy of a result that something else may hold."""
    if isinstance(result, list):
        return list(map(_own, result))
    return np.array(result, order="C") if isinstance(result, np.ndarray) else result


def _write_targets(
    out: Mapping[str, Any], targets: Mapping[str, Array], results: Mapping[str, Any]
) -> None:
    """Copies the results that kernels have not written in place."""
    for name, target in targets.items():
        check_target(name, target, results[name])
    for name, target in targets.items():
        if target is not results[name]:
            target[...] = results[name]
        if is_tensor(tensor := out[name]):
            if tensor.is_neg() or tensor.is_conj():  # NumPy saw only a copy of it
                tensor.detach().copy_(as_tensor(target))
            mark_written(tensor)
