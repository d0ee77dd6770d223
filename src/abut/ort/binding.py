"""Inputs and outputs that are bound to memory before a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from abut.ir.errors import ArgumentError
from abut.ir.spec import Array
from abut.model.model import Model
from abut.ort import values
from abut.ort.values import OrtValue, location, moved

if TYPE_CHECKING:
    from abut.ort.session import InferenceSession


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an array to write to, or the device to make one on
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device, dtype = values.device_name(device_type, device_id), values.dtype_of(element_type)
        self._inputs[name] = values.at_address(buffer_ptr, shape, dtype, device)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.array

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = values.device_name(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = device
        elif element_type is None or shape is None:
            raise ArgumentError(f"output {name!r} has a buffer; expected its type and shape too")
        else:
            dtype = values.dtype_of(element_type)
            self._outputs[name] = values.at_address(buffer_ptr, shape, dtype, device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.array

    def synchronize_inputs(self) -> None:
        arrays = (*self._inputs.values(), *self._outputs.values())
        for device in {x if isinstance(x, str) else location(x) for x in arrays}:
            values.wait_for(device)

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(result) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def run(self, model: Model) -> None:
        """What lies on the model's CUDA device stays there."""
        if not self._outputs:
            raise ArgumentError("no output is bound; expected at least one")
        self.synchronize_inputs()
        places = {
            name: x if isinstance(x, str) else location(x) for name, x in self._outputs.items()
        }
        feed = {
            name: x if location(x) == model.device else moved(x, "cpu")
            for name, x in self._inputs.items()
        }
        if model.device in places.values() and model.device not in map(location, feed.values()):
            feed |= {name: moved(feed[name], model.device) for name in list(feed)[:1]}
        home = model.device if model.device in map(location, feed.values()) else "cpu"
        out = {
            name: x
            for name, x in self._outputs.items()
            if places[name] == home and not isinstance(x, str)
        }
        results = model.run(feed, out, outputs=places)
        for name, bound in self._outputs.items():
            if isinstance(bound, str):
                results[name] = moved(results[name], bound)
            elif name not in out:
                values.fill(bound, results[name])
                results[name] = bound
        self._results = [OrtValue(results[name]) for name in places]
        self.synchronize_outputs()
