"""Functions, a model's own or ONNX's, as the nodes that a call of one stands for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx

from abut.ir.errors import ModelError, UnsupportedError
from abut.operators.limits import MOST_NESTING, MOST_NODES

Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]


def key_of(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def check_size(graph: onnx.GraphProto, functions: Functions) -> None:
    """Counts the nodes as they are once all calls are written out, without doing that."""
    sizes: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes, and how many levels lie below them."""
        count = levels = 0
        for node in nodes if depth <= MOST_NESTING else ():
            inner = [measure(one.g.node, depth + 1) for one in node.attribute if one.HasField("g")]
            if functions and (key := key_of(node)) in functions:
                sizes[key] = sizes.get(key) or measure(functions[key].node, depth + 1)
                inner.append(sizes[key])
            count += 1 + sum(size for size, _ in inner)
            levels = max([levels, *(below + 1 for _, below in inner)])
        if depth + levels > MOST_NESTING:
            raise UnsupportedError(
                f"subgraphs and functions nest deeper than the limit of {MOST_NESTING}"
            )
        return count, levels

    if (count := measure(graph.node, 0)[0]) > MOST_NODES:
        raise UnsupportedError(f"the model has {count:,} nodes; the limit is {MOST_NODES:,}")


def called(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the attributes of the call, or else their defaults."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(
            f"it has {len(call.input)} inputs and {len(call.output)} outputs; the function has "
            f"{len(function.input)} and {len(function.output)}"
        )
    body = onnx.GraphProto(node=function.node)
    _fill_in(body, {one.name: one for one in (*function.attribute_proto, *call.attribute)})
    return list(body.node)


def _fill_in(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in graph.node:
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if not (reference := attribute.ref_attr_name):
                if attribute.HasField("g"):
                    _fill_in(attribute.g, given)
            elif reference in given:
                name = attribute.name
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                del node.attribute[place]


def definition(
    schema: onnx.defs.OpSchema, opset: int, call: onnx.NodeProto, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto | None:
    """The function by which ONNX defines an operator, if it has one for this call."""
    untyped: Any = schema  # its stubs lack what follows
    versions = untyped.function_opset_versions or untyped.context_dependent_function_opset_versions
    if not versions:
        return None
    version = max((one for one in versions if one <= opset), default=min(versions))
    try:
        if untyped.has_function:
            content = untyped.get_function_with_opset_version(version)
        else:
            described = (call.SerializeToString(), [one.SerializeToString() for one in types])
            content = untyped.get_context_dependent_function_with_opset_version(version, *described)
    except (ValueError, RuntimeError, IndexError, onnx.checker.ValidationError) as error:
        raise ModelError(f"ONNX cannot write it out: {error}") from error
    function = onnx.FunctionProto.FromString(content)
    defaults = (formal.default_value for formal in schema.attributes.values())
    function.attribute_proto.extend(one for one in defaults if one.type)
    return function if function.node else None
