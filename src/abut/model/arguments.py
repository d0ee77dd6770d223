"""Checks what a caller hands to a model, before anything is written."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from abut.interop.host import as_numpy
from abut.interop.libraries import is_on_device
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.network import Port, Value
from abut.ir.spec import Shape, Spec
from abut.model import resident
from abut.model.runner import Runner
from abut.operators.limits import check_shape


def input_specs(runner: Runner, inputs: Mapping[str, Any]) -> dict[Value, Spec]:
    """From a shape or an array for each input whose shape the model leaves open."""
    _check_mapping(inputs)
    fixed = {
        port.name: port.fixed_shape
        for port in runner.network.inputs
        if port.fixed_shape is not None
    }
    given = fixed | {name: _shape_of(name, one) for name, one in inputs.items()}
    _check_names(runner, given)
    specs = {}
    for port, value in runner.network.inputs.items():
        specs[value] = spec = Spec(
            given[port.name], np.dtype(object) if port.dtype is None else port.dtype
        )
        check_shape(spec.shape, spec.dtype.itemsize)
        _check_shape(port, spec.shape)
    return specs


def input_arrays(runner: Runner, inputs: Mapping[str, Any]) -> dict[Value, Any]:
    _check_mapping(inputs)
    _check_names(runner, inputs)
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


def _shape_of(name: str, given: Any) -> Shape:
    try:
        return tuple(map(operator.index, getattr(given, "shape", given)))
    except TypeError:
        raise DTypeError(f"input {name!r} is {given!r}; expected a shape or an array") from None


def _check_mapping(inputs: object) -> None:
    if not isinstance(inputs, (dict, Mapping)):  # a dict is told apart several times as fast
        raise DTypeError(
            f"inputs is a {type(inputs).__name__}; expected a dictionary by input name"
        )


def _check_names(runner: Runner, given: Mapping[str, Any]) -> None:
    names = [port.name for port in runner.network.inputs]
    if given.keys() != set(names):
        raise ArgumentError(f"inputs has {list(given)}; expected {names}")


def _check_shape(port: Port, shape: Shape) -> None:
    if not port.admits(shape):
        raise ShapeError(f"input {port.name!r} has shape {shape}; expected {port.shape}")
