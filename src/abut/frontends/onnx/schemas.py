"""Asks ONNX's schemas whether a node is well formed, and for its outputs' types and ranks.

Sizes are not taken from them: the operator rules work those out, for each input shape.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Port
from abut.ir.spec import Array, ceil_divide
from abut.operators.limits import check_shape

_LONGEST_SHAPE = 64  # a longer integer vector is data, not sizes or axes
_ELEMENT_NAMES = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}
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
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return Port(name, dtype_of(tensor.elem_type), shape, *_spelling(type))


def _spelling(type: onnx.TypeProto) -> tuple[str, DType | None]:
    """A type as ONNX's schemas write it, and that of the elements of the tensors in it."""
    match kind := type.WhichOneof("value"):
        case "tensor_type":
            element = type.tensor_type.elem_type
            return f"tensor({_element_name(element)})", dtype_of(element)
        case "sequence_type" | "optional_type":
            inner, dtype = _spelling(getattr(type, kind).elem_type)
            return f"{'seq' if kind == 'sequence_type' else 'optional'}({inner})", dtype
        case "map_type":
            key, (inner, _) = type.map_type.key_type, _spelling(type.map_type.value_type)
            return f"map({_element_name(key)},{inner})", None
    return "", None


def _element_name(element_type: int) -> str:
    return _ELEMENT_NAMES.get(element_type, "undefined")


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


def dense(sparse: onnx.SparseTensorProto) -> Array:
    values, indices, shape = array_of(sparse.values), array_of(sparse.indices), tuple(sparse.dims)
    check_shape(shape, values.itemsize)
    result = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
    try:
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        result.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(
            f"sparse tensor {sparse.values.name!r} does not fit its shape {shape}: {error}"
        ) from error
    return result


def stored_bytes(tensor: onnx.TensorProto) -> int:
    """The size of a tensor in a file, where types of less than a byte are packed."""
    if (dtype := dtype_of(tensor.data_type)) is None:
        raise ValueError(f"its type is {tensor.data_type}")
    narrow = re.match(r"(?:u?int|float)([246])(?:_|$)", dtype.name)
    return ceil_divide(
        math.prod(tensor.dims) * (int(narrow[1]) if narrow else 8 * dtype.itemsize), 8
    )


def plain_dtype(tensor: onnx.TensorProto, nbytes: int) -> DType | None:
    """The tensor's type, if `nbytes` of a file are its elements just as NumPy holds them."""
    check_shape(tensor.dims, 0)
    dtype = dtype_of(tensor.data_type)
    if dtype is None or dtype.hasobject or tensor.HasField("segment") or sys.byteorder != "little":
        return None
    is_whole = nbytes == stored_bytes(tensor) == math.prod(tensor.dims) * dtype.itemsize
    return dtype if is_whole else None


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    try:
        value = helper.get_attribute_value(attribute)
    except ValueError as error:
        raise ModelError(f"attribute {attribute.name!r} has no value") from error
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    if isinstance(value, onnx.SparseTensorProto):
        return dense(value)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant_of(attributes: Mapping[str, Any]) -> Array:
    """The value of a Constant node."""
    for name, value in attributes.items() if len(attributes) == 1 else ():
        if name in ("value", "sparse_value") and isinstance(value, np.ndarray):
            return value
        if (
            dtype := _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s"))
        ) is not None:
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                return np.array(value, dtype)
    raise ModelError(f"it has the attributes {list(attributes)}; expected one value")


def input_names(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, then the outer values that its subgraphs use."""
    return [
        *node.input,
        *(name for a in node.attribute if a.HasField("g") for name in _outer_names(a.g)),
    ]


def _outer_names(graph: onnx.GraphProto) -> Iterator[str]:
    own = {value.name for values in (graph.input, graph.initializer) for value in values}
    own.update(sparse.values.name for sparse in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in input_names(node)]
    used += [value.name for value in graph.output]
    return (name for name in dict.fromkeys(used) if name not in own)


def graph_of(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]) -> onnx.GraphProto:
    """A graph of one node. `types` has each value that it reads."""
    inputs = [helper.make_value_info(name, type) for name, type in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_graph([node], "node", inputs, outputs)


def schema_of(op: str, opset: int, domain: str = "") -> OpSchema:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except onnx.defs.SchemaError:
        where = f"opset {opset} of {domain or 'ai.onnx'!r}"
        known = domain in ("", "ai.onnx.ml")
        raise UnsupportedError(
            f"there is no such operator in {where}" if known else "abut does not have this operator"
        ) from None


def constraints(formals: Sequence[OpSchema.FormalParameter], count: int) -> list[str]:
    """For `count` inputs or outputs, the names of their types. Equal names mean equal types."""
    names = [formal.type_str for formal in formals] or [""]
    return names[:count] + names[-1:] * (count - len(names))  # the last may be variadic


def check_form(node: onnx.NodeProto, opsets: Mapping[str, int], schema: OpSchema) -> None:
    """Checks the numbers of inputs and outputs, and the attributes, but nothing of a subgraph."""
    if _has_hole(node, schema):
        raise ModelError("one of its inputs has no name")
    bare = onnx.NodeProto(
        op_type=node.op_type, domain=node.domain, input=node.input, output=node.output
    )
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            bare.attribute.append(
                helper.make_attribute(attribute.name, onnx.GraphProto(name="body"))
            )
        else:
            bare.attribute.append(attribute)
    context = onnx.checker.C.CheckerContext()
    # The checker refuses a deprecated operator, though runtimes have it.
    since = schema.since_version - 1 if schema.deprecated else opsets[node.domain]
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {**opsets, node.domain: since}
    try:
        if onnx.defs.has(node.op_type, since, node.domain):
            onnx.checker.check_node(bare, context)
        elif not schema.min_input <= len(node.input) <= schema.max_input or "" in node.input:
            raise ModelError(f"it has {len(node.input)} inputs; expected {schema.min_input}")
    except _REJECTIONS as error:
        raise ModelError(" ".join(str(error).split())) from error


def output_types(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, Array],
) -> dict[str, onnx.TypeProto]:
    """Leaves out the outputs of which nothing can be told.

    ONNX's inference rejects some valid nodes, so only their form and their types can be wrong here.
    """
    schema = schema_of(node.op_type, opsets[node.domain], node.domain)
    inferred: dict[str, onnx.TypeProto] = {}
    is_inferred = schema.has_type_and_shape_inference_function
    is_typed = all(type.WhichOneof("value") for type in types.values())
    if (
        is_inferred
        and is_typed
        and not _has_hole(node, schema)
        and not any(a.HasField("g") for a in node.attribute)
    ):
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        data = {name: numpy_helper.from_array(values) for name, values in constants.items()}
        with contextlib.suppress(*_REJECTIONS):
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, dict(types), data, None, imports
            )
    if len(inferred) < len(list(filter(None, node.output))) or not all(
        map(_is_complete, inferred.values())
    ):
        check_form(node, opsets, schema)
        inferred = _constrained_types(node, schema, types) | {
            name: x for name, x in inferred.items() if _is_complete(x)
        }
    return inferred


def _has_hole(node: onnx.NodeProto, schema: OpSchema) -> bool:
    """Whether a variadic input has no name, on which inference would crash."""
    return schema.max_input > len(schema.inputs) and "" in node.input[len(schema.inputs) - 1 :]


def _is_complete(type: onnx.TypeProto) -> bool:
    return bool(type.tensor_type.elem_type or type.WhichOneof("value") not in (None, "tensor_type"))


def _constrained_types(
    node: onnx.NodeProto, schema: OpSchema, types: Mapping[str, onnx.TypeProto]
) -> dict[str, onnx.TypeProto]:
    """What the schema's constraints alone say of the outputs, once they hold for the inputs."""
    allowed = {one.type_param_str: one.allowed_type_strs for one in schema.type_constraints}
    bound: dict[str, str] = {}
    for place, (name, kind) in enumerate(
        zip(node.input, constraints(schema.inputs, len(node.input)), strict=True)
    ):
        if name and (found := _spelling(types[name])[0]).startswith("tensor"):
            is_free = not schema.inputs[min(place, len(schema.inputs) - 1)].is_homogeneous
            expected = allowed.get(kind, [kind]) if is_free or kind not in bound else [bound[kind]]
            if found not in expected:
                raise ModelError(f"input {place} is {found}; expected {' or '.join(expected)}")
            bound[kind] = found
    numbers = {f"tensor({name})": number for number, name in _ELEMENT_NAMES.items()}
    results = {}
    for name, kind in zip(node.output, constraints(schema.outputs, len(node.output)), strict=True):
        choices = [bound[kind]] if kind in bound else allowed.get(kind, [kind])
        if len(choices) == 1 and choices[0] in numbers:
            results[name] = helper.make_tensor_type_proto(numbers[choices[0]], None)
    return results


def element_name(type: onnx.TypeProto) -> str:
    """The element type of a tensor, or of a map's values. It is empty if that is not known."""
    dtype = port_of("", type.map_type.value_type if type.HasField("map_type") else type).dtype
    return "" if dtype is None else dtype.name
