"""Turns an ONNX model into a network of abut's operators. Nothing after it knows of ONNX."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from abut.compute.halves import HALVES
from abut.frontends.onnx import (  # noqa: F401 (some only fill the table of rewrites)
    functions,
    legacy,
    microsoft,
    microsoft_attention,
    rewriting,
    schemas,
    subgraphs,
    versions,
)
from abut.frontends.onnx.assembler import Assembler, ImportState, is_computable, is_half
from abut.frontends.onnx.ordering import named_in_order
from abut.frontends.onnx.quantized import as_bytes
from abut.frontends.onnx.reading import Content, weights_of
from abut.frontends.onnx.shortcuts import Shortcuts
from abut.frontends.onnx.upgrades import has_operator, upgrade
from abut.interop.store import Keep
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.forks import imported
from abut.ir.network import Engine, Network, Node, Port, Value, blamed_on
from abut.ir.spec import FLOAT32
from abut.operators.limits import MOST_NESTING
from abut.operators.views import OPEN_ENDS

# abut has these for the types that it computes with, and the reference has them for the others.
_CONVERSIONS = ("Cast", "DequantizeLinear", "QuantizeLinear")


class Imported(NamedTuple):
    network: Network
    inputs: list[Port]
    outputs: list[Port]
    defaults: list[Port]  # the initializers that a caller may replace
    notes: list[str]
    precision: DType  # the 16-bit type of all its products of floats, or else float32


class _Site(NamedTuple):
    """Where a node stands: the network that it goes into, and what names and opsets mean there."""

    assembler: Assembler
    names: ChainMap[str, Value | None]
    opsets: dict[str, int]
    prefix: str = ""
    depth: int = 0


def import_model(content: Content, fed: Collection[str] = (), keep: Keep = np.asarray) -> Imported:
    """The initializers named in `fed` are inputs instead. Folded constants go through `keep`."""
    model, opsets = content.model, _opsets(content.model.opset_import)
    if not 0 < (opset := opsets.get("", versions.OLDEST_OPSET)) < 2**31:
        raise UnsupportedError(f"the model has opset {opset}; expected one that ONNX has")
    importer = _Importer({(f.domain, f.name, f.overload): f for f in model.functions})
    functions.check_size(model.graph, importer.functions)
    graph, assembler = model.graph, Assembler(ImportState(keep))
    weights = content.weights | weights_of(graph)
    names: dict[str, Value | None] = {name: Value.of(name, x) for name, x in weights.items()}
    inputs, defaults = list[Port](), list[Port]()
    for info in {info.name: info for info in graph.input}.values():
        is_input = info.name not in weights or info.name in fed
        port = schemas.port_of(info.name, info.type)
        if is_input:
            names[info.name] = assembler.input(importer.typed(info.name, info.type))
            inputs.append(port)
        elif port.dtype is not None:
            defaults.append(port)
    declared = {info.name: schemas.port_of(info.name, info.type) for info in graph.output}
    found = importer.read(_Site(assembler, ChainMap(names), opsets), graph.node, list(declared))
    results = [
        _as_declared(assembler, port, x) for port, x in zip(declared.values(), found, strict=True)
    ]
    outputs = [
        importer.completed(port, value)
        for port, value in zip(declared.values(), results, strict=True)
    ]
    types = assembler.state.product_types
    precision = next((half for half in HALVES if types == {half}), FLOAT32)
    return Imported(assembler.network(results), inputs, outputs, defaults, [], precision)


def _opsets(entries: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {entry.domain.removesuffix("ai.onnx"): entry.version for entry in entries}


def _as_declared(assembler: Assembler, port: Port, value: Value | None) -> Value:
    """Checks an output against its declared type.

    Its declared shape is ignored, since exporters often leave a size from the one input they saw.
    """
    if value is None:
        raise ModelError("an output of the model has no name")
    if port.dtype is None or value.dtype is None or port.dtype == value.dtype:
        return value
    if value.dtype == FLOAT32 and is_half(Value(port.name, port.dtype)):
        return assembler.cast(value, port.dtype)
    raise ModelError(f"output {port.name!r} is declared {port.dtype}, but is {value.dtype}")


class _Importer:
    def __init__(self, own_functions: functions.Functions) -> None:
        self.functions = own_functions
        self._types: dict[Value, onnx.TypeProto] = {}
        self._shortcuts = Shortcuts()

    def typed(self, name: str, type: onnx.TypeProto) -> Value:
        port, type = schemas.without_sizes(type)
        value = Value(name, port.dtype, None if port.shape is None else len(port.shape))
        self._types[value] = type
        return value

    def type_of(self, value: Value) -> onnx.TypeProto:
        if value.constant is not None:
            return schemas.tensor_type(value.constant.dtype, value.constant.shape)
        if value.shape is not None and value.dtype is not None:
            return schemas.tensor_type(value.dtype, value.shape)
        if value in self._types or value.dtype is None:
            return self._types.get(value, onnx.TypeProto())
        return schemas.tensor_type(
            value.dtype, None if value.rank is None else (None,) * value.rank
        )

    def completed(self, port: Port, value: Value) -> Port:
        found = schemas.port_of(port.name, self.type_of(value))
        return replace(found, shape=port.shape) if found.kind else port

    def read(
        self, site: _Site, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[Value | None]:
        """Adds the nodes that the outputs need, and gives those."""
        if site.depth > 2 * MOST_NESTING:  # ONNX's own functions add a few levels
            raise UnsupportedError(f"functions nest deeper than the limit of {MOST_NESTING}")
        ordered = named_in_order(nodes, outputs, site.names)
        used = {*outputs, *(name for _, proto in ordered for name in schemas.input_names(proto))}
        for name, proto in ordered:
            inputs = [site.names.get(one) if one else None for one in proto.input]
            with blamed_on(Node(_full_name(proto), site.prefix + name, [], [])):
                results = self._translate(site, proto, site.prefix + name, inputs, used)
            for output, value in zip(proto.output, results, strict=False):
                if output and value is not None:
                    site.names[output] = value
        return [site.names.get(name) for name in outputs]

    def _translate(
        self,
        site: _Site,
        proto: onnx.NodeProto,
        name: str,
        inputs: list[Value | None],
        used: Collection[str],
    ) -> Sequence[Value | None]:
        if (function := self.functions.get(functions.key_of(proto))) is not None:
            return self._call(site, function, proto, name, inputs)
        domain, op = proto.domain.removesuffix("ai.onnx"), proto.op_type
        if domain not in site.opsets:
            raise ModelError(f"the model imports no opset of the domain {domain!r}")
        attributes = {one.name: schemas.attribute_value(one) for one in proto.attribute}
        if (domain, op) == ("", "Constant"):
            return [Value.of(output, schemas.constant_of(attributes)) for output in proto.output]
        opset, rewrite = site.opsets[domain], rewriting.REWRITES.get((domain, op))
        if op == "DequantizeLinear" and all(x is None or x.constant is not None for x in inputs):
            inputs = [x and as_bytes(x, site.assembler.state.keep) for x in inputs]
        outputs = [Value(one, None) if one in used and one else None for one in proto.output]
        node = Node(op, name, list(inputs), outputs, attributes)
        if not domain and versions.is_outdated(op, opset):
            modern = functools.partial(versions.modern, opset)
            return self._rewrite(site, node, modern, versions.OLDEST_OPSET)
        if rewrite is not None and not onnx.defs.has(op, opset, domain):
            return self._rewrite(site, node, rewrite)

        schema, proto = schemas.schema_of(op, opset, domain), _as_called(proto, domain, inputs)
        node.attributes = {key: x for key, x in attributes.items() if key in schema.attributes}
        if not domain and op in ("If", "Loop", "Scan"):
            schemas.check_form(proto, site.opsets, schema)
            return self._control(site, node, opset)
        types = {one: self.type_of(x) for one, x in zip(proto.input, inputs, strict=True) if x}
        inferred = schemas.output_types(proto, site.opsets, types, _shape_data(proto, node))
        node.outputs = [
            value and self.typed(value.name, inferred.get(value.name, onnx.TypeProto()))
            for value in outputs
        ]
        if any(value.dtype is None for value in node.reads()):
            self._forget_ranks(node)
        if op == "Transpose" and node.result.rank is None and "perm" in attributes:
            node.result.rank = len(attributes["perm"])  # which the rule checks
            self._types.pop(node.result)
        if not domain and (result := self._shortcuts.result(site.assembler, node)) is not None:
            return [result]
        is_narrow = op in _CONVERSIONS and not all(map(is_computable, node.reads() + node.writes()))
        if (not domain or op == "ZipMap") and has_operator(op) and not is_narrow:
            return self._add(site.assembler, node, opset)
        if rewrite is not None:
            return self._rewrite(site, node, rewrite)
        described = [types.get(one, onnx.TypeProto()) for one in proto.input]
        if (function := functions.definition(schema, opset, proto, described)) is not None:
            return self._call(site, function, proto, name, inputs)
        return self._add_fallback(site, node, proto, types)

    def _forget_ranks(self, node: Node) -> None:
        """Drops the inferred ranks, for a node whose results are not checked against them."""
        for value in node.writes():
            if value.dtype is not None:
                value.rank = None
                self._types.pop(value, None)

    def _add(self, assembler: Assembler, node: Node, opset: int) -> Sequence[Value | None]:
        if node.op != "Split":  # a Split makes one part for each output, even an unused one
            del node.outputs[max(n for n, x in enumerate(node.outputs) if x) + 1 :]
        results = list(node.outputs)
        upgrade(assembler, node, opset)
        assembler.add(node)
        return results

    def _add_fallback(
        self, site: _Site, node: Node, proto: onnx.NodeProto, types: dict[str, onnx.TypeProto]
    ) -> Sequence[Value | None]:
        """Adds a node that `onnx.reference` runs."""
        reference = imported("abut.frontends.onnx.reference").Reference  # few models need it
        self._forget_ranks(node)
        proto.output[:] = [value.name if value else "" for value in node.outputs]
        node.op = _full_name(proto)
        site.assembler.add_host(node, reference(proto, site.opsets, types), Engine.REFERENCE)
        return node.outputs

    def _call(
        self,
        site: _Site,
        function: onnx.FunctionProto,
        proto: onnx.NodeProto,
        name: str,
        inputs: Sequence[Value | None],
    ) -> list[Value | None]:
        names = dict(zip(function.input, [*inputs, *[None] * len(function.input)], strict=False))
        opsets = site.opsets | _opsets(function.opset_import)
        inner = _Site(
            site.assembler, site.names.new_child(names), opsets, f"{name}/", site.depth + 1
        )
        wanted = [
            own if one else "" for own, one in zip(function.output, proto.output, strict=False)
        ]
        return self.read(inner, functions.called(function, proto), wanted)

    def _rewrite(
        self, site: _Site, node: Node, function: rewriting.Rewrite, opset: int = rewriting.OPSET
    ) -> list[Value | None]:
        inner = site._replace(opsets={"": opset})

        def translate(proto: onnx.NodeProto, inputs: list[Value | None]) -> Sequence[Value | None]:
            if any(attribute.HasField("g") for attribute in proto.attribute):
                raise ModelError("an attribute is a graph; expected numbers or text")
            return self._translate(inner, proto, node.name, inputs, proto.output)

        return rewriting.apply_rewrite(function, rewriting.Writer(site.assembler, node, translate))

    def _control(self, site: _Site, node: Node, opset: int) -> list[Value]:
        def read(inner: Assembler, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
            names: dict[str, Value | None] = {
                name: Value.of(name, array) for name, array in weights_of(graph).items()
            }
            for info, value in zip(graph.input, inputs, strict=False):
                names[info.name] = value
                if value.dtype is None and info.type.WhichOneof("value"):
                    self._types[value] = info.type
            own = site._replace(assembler=inner, names=site.names.new_child(names))
            results = self.read(own, graph.node, [info.name for info in graph.output])
            if None in results:
                raise ModelError(f"an output of its graph {graph.name!r} has no name")
            return list(filter(None, results))

        graphs = subgraphs.Subgraphs(read, self._types)
        if node.op == "Scan":
            return subgraphs.scan(graphs, site.assembler, node, opset)
        build = subgraphs.branch if node.op == "If" else subgraphs.loop
        return build(graphs, site.assembler, node)


def _full_name(proto: onnx.NodeProto) -> str:
    return ".".join(filter(None, (proto.domain.removesuffix("ai.onnx"), proto.op_type)))


def _as_called(
    proto: onnx.NodeProto, domain: str, inputs: Sequence[Value | None]
) -> onnx.NodeProto:
    """A copy with a name of its own for each input. A function's caller may have left some out."""
    names = ["" if value is None else f"input {number}" for number, value in enumerate(inputs)]
    return onnx.NodeProto(
        op_type=proto.op_type,
        domain=domain,
        input=names,
        output=proto.output,
        attribute=proto.attribute,
    )


def _shape_data(proto: onnx.NodeProto, node: Node) -> dict[str, np.typing.NDArray[np.integer]]:
    """The constants from which ONNX may infer a rank, or the length of a shape."""
    if node.op == "Slice":
        ends, steps = (np.ravel(node.constant(position)).tolist() for position in (2, 4))
        if any(
            end in OPEN_ENDS and step and step < 0 for end, step in zip(ends, steps, strict=False)
        ):
            return {}  # ONNX would infer an empty result from these ends
    return {
        name: x.constant
        for name, x in zip(proto.input, node.inputs, strict=True)
        if x
        and x.constant is not None
        and schemas.is_shape_like(x.constant.dtype, x.constant.shape)
    }
