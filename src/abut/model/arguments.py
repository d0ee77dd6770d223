"""Checks what a caller hands to a model, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abut.arrays.host import as_numpy
from abut.arrays.libraries import is_on_device
from abut.core.errors import ArgumentError, DTypeError, ShapeError
from abut.core.spec import Array, Shape, Spec
from abut.graph.limits import check_shape
from abut.graph.network import Port, Value
from abut.model import resident
from abut.model.runner import Runner


def input_specs(runner: Runner, shapes: Mapping[str, Sequence[int]]) -> dict[Value, Spec]:
    fixed = {
        port.name: port.fixed_shape
        for port in runner.network.inputs
        if port.fixed_shape is not None
    }
    given = fixed | {name: getattr(shape, "shape", shape) for name, shape in shapes.items()}
    _check_names(runner, given, "shapes")
    specs = {}
    for port, value in runner.network.inputs.items():
        specs[value] = spec = Spec(
            given[port.name], np.dtype(object) if port.dtype is None else port.dtype
        )
        check_shape(spec.shape, spec.dtype.itemsize)
        _check_shape(port, spec.shape)
    return specs


def input_arrays(runner: Runner, inputs: Mapping[str, Any]) -> dict[Value, Any]:
    _check_names(runner, inputs, "inputs")
    arrays = {}
    for port, value in runner.network.inputs.items():
        array = inputs[port.name]
        if port.dtype is not None:
            is_resident = type(array) is not np.ndarray and is_on_device(array)
            array = resident.as_input(runner, port.name, array) if is_resident else as_numpy(array)
            if array.dtype != port.dtype and port.dtype.kind != "O":
                raise DTypeError(
                    f"input {port.name!r} has dtype {array.dtype}; expected {port.dtype}"
                )
            _check_shape(port, array.shape)
        arrays[value] = array
    return arrays


def _check_names(runner: Runner, given: Mapping[str, Any], what: str) -> None:
    if not isinstance(given, Mapping):
        raise DTypeError(f"{what} is a {type(given).__name__}; expected a dictionary by input name")
    names = [port.name for port in runner.network.inputs]
    if given.keys() != set(names):
        raise ArgumentError(f"{what} has {list(given)}; expected {names}")


def output_targets(
    runner: Runner, out: Mapping[str, Any], values: dict[Value, Any]
) -> dict[str, Array]:
    """Checks `out`. Arrays that kernels can safely write themselves go into `values`."""
    targets = {name: as_numpy(array) for name, array in out.items()}
    outputs = runner.named_outputs(out)
    if copied := [name for name, array in out.items() if isinstance(array, list | tuple)]:
        raise DTypeError(f"out has a list for {copied}; expected an array")
    # With one stage, no error can come after the first write.
    if len(runner.stages) == 1 and (plan := runner.first_plan(values)):
        specs = dict(zip(plan.stretch.outputs, plan.outputs, strict=True))
        for name, target in targets.items():
            value = outputs[name]
            check_target(name, target, specs.get(value, values.get(value, value.constant)))
        for name, target in targets.items():
            is_apart = not any(np.may_share_memory(target, array) for array in values.values())
            if outputs[name] in specs and target.flags.carray and is_apart:
                values.setdefault(outputs[name], target)
    return targets


def _check_shape(port: Port, shape: Shape) -> None:
    if not port.admits(shape):
        raise ShapeError(f"input {port.name!r} has shape {shape}; expected {port.shape}")


def check_target(name: str, target: Array, result: Array | Spec) -> None:
    resident.check_target(name, target, result)
    if not target.flags.writeable:
        raise ArgumentError(f"out[{name!r}] is read-only")
