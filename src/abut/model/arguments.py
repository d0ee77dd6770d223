"""Checks what a caller hands to a model, before anything is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abut.arrays.host import as_numpy
from abut.arrays.libraries import is_on_device
from abut.core.errors import ArgumentError, DTypeError, ShapeError
from abut.core.spec import Shape, Spec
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


def _check_shape(port: Port, shape: Shape) -> None:
    if not port.admits(shape):
        raise ShapeError(f"input {port.name!r} has shape {shape}; expected {port.shape}")
