"""The `onnx.backend` interface, through which ONNX's own test suite runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from abut.backends import registry
from abut.frontends.onnx.schemas import graph_of, tensor_type
from abut.ir.errors import ArgumentError, DeviceError
from abut.model.model import Model, load

_LOAD_OPTIONS = [name for name in load.__kwdefaults__ or () if name != "device"]
_ONNX_OPTIONS = ("opset_version", "rtol", "atol")  # for `run_node`, and from ONNX's test runner


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs by name, in order, or one alone."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip((port.name for port in self.model.inputs), given, strict=True))
        results = self.model.run(inputs)
        outputs: tuple[Any, ...] = base.namedtupledict("Outputs", list(results))(*results.values())
        return outputs


class Backend(base.Backend):
    """`device` is ONNX's "CPU" or one of abut's names. Other keywords go to `abut.load`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        options = {name: value for name, value in kwargs.items() if name not in _ONNX_OPTIONS}
        if unknown := sorted(options.keys() - set(_LOAD_OPTIONS)):
            raise ArgumentError(f"the keywords {unknown} are unknown; expected {_LOAD_OPTIONS}")
        return PreparedModel(load(model, device=device.lower(), **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = graph_of(node, {name: tensor_type(x.dtype, x.shape) for name, x in arrays.items()})
        opset = helper.make_opsetid(
            node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        )
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(
            arrays
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            return bool(registry.choose(device.lower()))
        except DeviceError:
            return False


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible
