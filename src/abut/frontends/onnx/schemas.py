"""Asks ONNX's schemas whether a node is well formed, and for its outputs' types and ranks.

Sizes are not taken from them: the operator rules work those out, for each input shape.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Port
from abut.ir.spec import Array
from abut.operators.limits import check_shape

_LONGEST_SHAPE = 64  # a longer integer vector is data, not sizes or axes
_REJECTIONS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ValueError,
    RuntimeError,
)


def dtype_of(element_type: int) -> DType | None:
    known = element_type in helper.get_all_tensor_dtypes()
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type)) if known else None


def port_of(name: str, type: onnx.TypeProto) -> Port:
    tensor = type.tensor_type
    sizes = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    return Port(
        name, dtype_of(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None
    )


@functools.lru_cache(4096)
def tensor_type(dtype: DType, shape: tuple[int | str | None, ...] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def is_shape_like(dtype: DType, shape: tuple[Any, ...]) -> bool:
    is_short = len(shape) <= 1 and all(isinstance(n, int) and n <= _LONGEST_SHAPE for n in shape)
    return is_short and dtype.kind in "iu"


def without_sizes(type: onnx.TypeProto) -> tuple[Port, onnx.TypeProto]:
    """Forgets a tensor's sizes, unless it may itself be a shape, whose length is a rank."""
    port = port_of("", type)
    if port.dtype is None or port.shape is None or is_shape_like(port.dtype, port.shape):
        return port, type
    return port, tensor_type(port.dtype, (None,) * len(port.shape))


def array_of(tensor: onnx.TensorProto) -> Array:
    try:
        check_shape(tensor.dims, 0)
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, AssertionError, OverflowError) as error:
        shape = tuple(tensor.dims)
        raise ModelError(
            f"tensor {tensor.name!r} does not hold its type and shape {shape}: {error}"
        ) from error


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError as error:
        raise ModelError(f"attribute {attribute.name!r} has no value") from error
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def input_names(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, then the outer values that its subgraphs use."""
    return [*node.input, *(name for a in node.attribute if a.g.node for name in _outer_names(a.g))]


def _outer_names(graph: onnx.GraphProto) -> Iterator[str]:
    own = {value.name for values in (graph.input, graph.initializer) for value in values}
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in input_names(node)]
    return (name for name in [*used, *(value.name for value in graph.output)] if name not in own)


def graph_of(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]) -> onnx.GraphProto:
    """A graph of one node. `types` has each value that it reads."""
    inputs = [helper.make_value_info(name, type) for name, type in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_graph([node], "node", inputs, outputs)


def schema_of(op: str, opset: int, domain: str = "") -> onnx.defs.OpSchema:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        where = f"opset {opset} of {domain or 'ai.onnx'!r}"
        raise UnsupportedError(f"there is no such operator in {where}") from None


def constraints(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
    """For `count` inputs or outputs, the names of their types. Equal names mean equal types."""
    names = [formal.type_str for formal in formals] or [""]
    return names[:count] + names[-1:] * (count - len(names))  # the last may be variadic


def output_types(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, Array],
) -> dict[str, onnx.TypeProto]:
    """Leaves out the outputs of which nothing can be told."""
    if node.domain not in opsets:
        raise ModelError(f"the model imports no opset of the domain {node.domain!r}")
    schema = schema_of(node.op_type, opsets[node.domain], node.domain)
    if (
        schema.inputs
        and schema.inputs[-1].option == onnx.defs.OpSchema.FormalParameterOption.Variadic
        and "" in node.input[len(schema.inputs) - 1 :]
    ):
        raise ModelError(f"its inputs are {list(node.input)}; expected a name for each")
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    if not all(type.WhichOneof("value") for type in types.values()):
        return {}
    data = {name: numpy_helper.from_array(values) for name, values in constants.items()}
    try:
        if schema.has_type_and_shape_inference_function and len(input_names(node)) == len(
            node.input
        ):
            return onnx.shape_inference.infer_node_outputs(
                schema, node, dict(types), data, None, imports
            )
        if not schema.has_type_and_shape_inference_function and not schema.deprecated:
            # Inference through a function's body checks neither inputs nor attributes.
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
            onnx.checker.check_node(node, context)
        model = helper.make_model(graph_of(node, types), opset_imports=imports)
        return {
            value.name: value.type
            for value in onnx.shape_inference.infer_shapes(model).graph.output
        }
    except _REJECTIONS as error:
        raise ModelError(" ".join(str(error).split())) from error
