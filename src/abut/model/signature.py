"""A model's inputs and outputs by name, and the checks of what a caller hands to them."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from abut.frontends.onnx.importer import Imported
from abut.interop.host import as_numpy
from abut.interop.libraries import is_on_device
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.network import Port, Value
from abut.ir.spec import Shape, Spec
from abut.model import resident
from abut.model.replay import Replay
from abut.model.runner import Runner
from abut.operators.limits import check_shape

_MOST_OUTPUT_SETS = 16


class Signature:
    def __init__(self, imported: Imported, runner: Runner) -> None:
        self.runner, self.notes = runner, imported.notes
        names = [port.name for port in imported.outputs]
        self.outputs = dict(zip(names, runner.network.outputs, strict=True))
        self.replay: Replay | None = None  # of the last run on device arrays
        self._by_outputs: dict[frozenset[str], Signature] = {}
        self._take(dict(zip(imported.inputs, runner.network.inputs, strict=True)))

    def for_inputs(self, names: Collection[str]) -> Signature:
        """A signature that takes only some of the inputs."""
        (twin := copy.copy(self))._take({x: y for x, y in self.inputs.items() if x.name in names})
        return twin

    def for_outputs(self, names: Collection[str]) -> Signature:
        """A signature that computes only some of the outputs."""
        if (key := frozenset(names)) == self.outputs.keys():
            return self
        if (twin := self._by_outputs.get(key)) is None:
            if odd := [name for name in names if name not in self.outputs]:
                raise ArgumentError(f"outputs has {odd}; expected some of {list(self.outputs)}")
            if len(self._by_outputs) >= _MOST_OUTPUT_SETS:
                self._by_outputs.clear()
            twin = copy.copy(self)
            twin.outputs = {name: x for name, x in self.outputs.items() if name in key}
            twin.runner = self.runner.for_outputs(list(twin.outputs.values()))
            twin.replay, twin._by_outputs, self._by_outputs[key] = None, {}, twin
        return twin

    def _take(self, inputs: dict[Port, Value]) -> None:
        self.inputs = inputs
        self.names = frozenset(port.name for port in self.inputs)
        self._entries = [
            (port.name, port, value, set[Shape]()) for port, value in self.inputs.items()
        ]
        self._optional = {
            port.name: None for port in self.inputs if port.kind.startswith("optional")
        }

    def specs(self, inputs: Mapping[str, Any]) -> dict[Value, Spec]:
        """Each input's shape and type. `inputs` has a shape or an array for each open one."""
        fixed = {x.name: x.fixed_shape for x in self.inputs if x.fixed_shape is not None}
        unshaped = {x.name: () for x in self.inputs if x.dtype is None and x.name in inputs}
        given = {name: _shape_of(name, x) for name, x in inputs.items() if name not in unshaped}
        shapes = self._complete(fixed | unshaped | given)
        specs = {}
        for port, value in self.inputs.items():
            dtype = np.dtype(object) if port.dtype is None else port.dtype
            specs[value] = spec = Spec(shapes[port.name] or (), dtype)
            check_shape(spec.shape, spec.dtype.itemsize)
            _check_shape(port, spec.shape)
        return specs

    def arrays(self, inputs: Mapping[str, Any]) -> dict[Value, Any]:
        """Checks and converts the caller's inputs, before anything is written."""
        if inputs.keys() != self.names:
            inputs = self._complete(inputs)
        arrays = {}
        for name, port, value, admitted in self._entries:
            array = inputs[name]
            if type(array) is not np.ndarray or array.dtype is not port.dtype:
                array = self._converted(port, array)
            if port.dtype is not None and array.shape not in admitted:
                _check_shape(port, array.shape)
                admitted.clear()
                admitted.add(array.shape)
            arrays[value] = array
        return arrays

    def _complete(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if (whole := {**self._optional, **given}).keys() != self.names:
            names = [port.name for port in self.inputs]
            raise ArgumentError(f"inputs has {list(given)}; expected {names}")
        return whole

    def _converted(self, port: Port, given: Any) -> Any:
        kind = port.kind.removeprefix("optional(")
        if port.element is None or (given is None and kind != port.kind):
            return given
        if kind.startswith("seq"):
            if not isinstance(given, list | tuple):
                found = type(given).__name__
                raise DTypeError(f"input {port.name!r} is a {found}; expected a list of arrays")
            return [_typed(port, as_numpy(part)) for part in given]
        if port.dtype is not None and is_on_device(given):
            return _typed(port, resident.as_input(self.runner, port.name, given))
        return _typed(port, as_numpy(given))


def _typed(port: Port, array: Any) -> Any:
    if port.element is not None and port.element.hasobject and array.dtype.kind in "OUS":
        return array.astype(str if array.dtype.kind == "S" else object, copy=False).astype(
            object, copy=False
        )
    if array.dtype != port.element:
        raise DTypeError(f"input {port.name!r} has dtype {array.dtype}; expected {port.element}")
    return array


def _shape_of(name: str, given: Any) -> Shape:
    try:
        return tuple(map(operator.index, getattr(given, "shape", given)))
    except TypeError:
        raise DTypeError(f"input {name!r} is {given!r}; expected a shape or an array") from None


def _check_shape(port: Port, shape: Shape) -> None:
    if not port.admits(shape):
        raise ShapeError(f"input {port.name!r} has shape {shape}; expected {port.shape}")
