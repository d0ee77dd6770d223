"""What a session says of its model."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from abut.frontends.onnx.reading import Content
from abut.ir.network import Port

_MOST_SHOWN = 1024  # elements of a weight whose values may decide a shape


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(port: Port) -> NodeArg:
        return NodeArg(port.name, port.kind, list(port.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: onnx.ModelProto) -> ModelMetadata:
        names = (model.producer_name, model.graph.name, model.domain)
        texts = (model.doc_string, model.graph.doc_string)
        entries = {entry.key: entry.value for entry in model.metadata_props}
        return ModelMetadata(*names, *texts, model.model_version, entries)


def fix_sizes(model: onnx.ModelProto, sizes: Mapping[tuple[str, str], int]) -> None:
    """Each key is the name of a dimension's field, and its value there."""
    for port in model.graph.input if sizes else ():
        for dimension in port.type.tensor_type.shape.dim:
            for (field, text), size in sizes.items():
                if getattr(dimension, field).lower() == text.lower():
                    dimension.dim_value = size


def inferred_outputs(content: Content, ports: Sequence[Port]) -> list[NodeArg]:
    """With the sizes that ONNX can work out, where the file leaves them open."""
    if all(port.fixed_shape is not None for port in ports):
        return list(map(NodeArg.of, ports))
    model = copy.deepcopy(content.model)
    graph, inputs = model.graph, {port.name for port in model.graph.input}
    for name, weight in content.weights.items():
        if weight.size <= _MOST_SHOWN:
            graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        elif name not in inputs:
            element = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, weight.shape))
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except onnx.shape_inference.InferenceError:  # such as a stale shape, which abut has let pass
        return list(map(NodeArg.of, ports))
    types = {port.name: port.type.tensor_type for port in graph.output}
    return [
        NodeArg(port.name, port.kind, _merged(port, types[port.name].shape.dim)) for port in ports
    ]


def _merged(port: Port, found: Sequence[onnx.TensorShapeProto.Dimension]) -> list[int | str | None]:
    sizes: list[int | str | None] = [
        x.dim_value
        if x.HasField("dim_value")
        else None
        if x.dim_param.startswith("unk__")
        else x.dim_param or None
        for x in found
    ]
    if port.shape is None or len(port.shape) != len(sizes):
        return sizes if port.shape is None else list(port.shape)
    return [
        new if old is None or isinstance(new, int) else old
        for old, new in zip(port.shape, sizes, strict=True)
    ]
