"""Turns an ONNX model into a network: checks each node, picks its engine, and folds constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from abut.frontends.onnx import schemas
from abut.frontends.onnx.ordering import named_in_order
from abut.frontends.onnx.reading import Content
from abut.frontends.onnx.reference import Reference
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, UnsupportedError
from abut.ir.network import Engine, Network, Node, Port, Value, blamed_on
from abut.ir.spec import FLOAT32, Array
from abut.operators import RULES
from abut.operators.engines import (
    HALVES,
    assign_engine,
    is_identity,
    is_numeric,
    needs_no_arithmetic,
)
from abut.operators.limits import check_memory
from abut.operators.views import OPEN_ENDS
from abut.passes.sizes import fold

OLDEST_OPSET = 7
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# What older opsets give as attributes, in the order in which newer ones take it as inputs.
_FORMER_ATTRIBUTES = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    "Upsample": ("scales",),
    **{op: ("axes",) for op in RULES if op.startswith("Reduce")},
}


def import_model(content: Content) -> Network:
    model, weights = content
    if model.functions:
        from onnx.inliner import inline_local_functions

        try:
            model = inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(f"the model's functions are malformed: {error}") from error
    opsets = {entry.domain.removesuffix("ai.onnx"): entry.version for entry in model.opset_import}
    if not OLDEST_OPSET <= opsets.get("", OLDEST_OPSET) < 2**31:
        raise UnsupportedError(
            f"the model has opset {opsets['']}; expected {OLDEST_OPSET} or later"
        )
    return _Importer(opsets, weights).network(model.graph)


class _Importer:
    def __init__(self, opsets: dict[str, int], weights: dict[str, Array]) -> None:
        self.opsets = opsets
        self.values = {name: Value.of(name, array) for name, array in weights.items()}
        self.types: dict[Value, onnx.TypeProto] = {}
        self.sequences: dict[Value, list[Value]] = {}
        self.casts: dict[tuple[Value, DType], Value] = {}
        # The float32 values that stand for 16-bit ones. They go by name, since a Cast to float32
        # gives the same value a name that does not.
        self.halves: dict[str, DType] = {}
        self.has_widened = False
        self.nodes: list[Node] = []
        self.folded_bytes = 0

    def network(self, graph: onnx.GraphProto) -> Network:
        if graph.sparse_initializer:
            raise UnsupportedError("the model has sparse initializers; expected dense ones")
        inputs = {}
        for info in graph.input:
            if info.name not in self.values:
                self.values[info.name] = self.typed(info.name, info.type)
                inputs[schemas.port_of(info.name, info.type)] = self.values[info.name]
        nodes = named_in_order(graph, set(self.values))
        used = {name for _, proto in nodes for name in schemas.input_names(proto)}
        used.update(info.name for info in graph.output)
        for name, proto in nodes:
            # Old exporters name a mask or indices that nothing reads, and that no kernel makes.
            if proto.op_type in ("Dropout", "MaxPool") and used.isdisjoint(proto.output[1:]):
                del proto.output[1:]
            node = Node(proto.op_type, name, [], [], opset=self.opsets.get("", 0))
            with blamed_on(node):
                self.add(node, proto)
        ports = [schemas.port_of(info.name, info.type) for info in graph.output]
        network = Network(inputs, dict(map(self.output, ports)), self.nodes)
        network.prune()
        if self.has_widened:
            network.notes.append("16-bit floats are computed in float32")
        if any(node.op_type == "DequantizeLinear" for node in graph.node):
            network.notes.append("quantised operators are computed in float32")
        return network

    def output(self, port: Port) -> tuple[Port, Value]:
        if port.name not in self.values:
            raise ModelError("an output of the model has no name")
        value = self.values[port.name]
        declared = self.halves.get(port.name) if port.dtype is None else port.dtype
        if declared is not None and declared in HALVES and value.dtype == FLOAT32:
            value = self.cast(value, declared)
        if port.dtype is not None and value.dtype is not None and port.dtype != value.dtype:
            raise ModelError(f"output {port.name!r} is declared {port.dtype}, but is {value.dtype}")
        return replace(port, dtype=port.dtype if value.dtype is None else value.dtype), value

    def typed(self, name: str, type: onnx.TypeProto) -> Value:
        port, type = schemas.without_sizes(type)
        value = Value(name, port.dtype, None if port.shape is None else len(port.shape))
        self.types[value] = type
        return value

    def type_of(self, value: Value) -> onnx.TypeProto:
        if isinstance(value.constant, np.ndarray):
            return schemas.tensor_type(value.constant.dtype, value.constant.shape)
        if value in self.types or value.dtype is None:
            return self.types.get(value, onnx.TypeProto())
        return schemas.tensor_type(
            value.dtype, None if value.rank is None else (None,) * value.rank
        )

    def add(self, node: Node, proto: onnx.NodeProto) -> None:
        proto.domain = proto.domain.removesuffix("ai.onnx")
        if proto.domain and (proto.domain, node.op) != ("com.microsoft", "QLinearConcat"):
            node.op = f"{proto.domain}.{node.op}"
        node.attributes = {one.name: schemas.attribute_value(one) for one in proto.attribute}
        if node.op == "Constant" and isinstance(node.attributes.get("value"), np.ndarray):
            self.values.update(
                {name: Value.of(name, node.attributes["value"]) for name in proto.output}
            )
            return
        read = self.widened(
            node, {name: self.values[name] for name in schemas.input_names(proto) if name}
        )
        node.inputs = [read.get(name) for name in proto.input]
        types = {name: self.type_of(value) for name, value in read.items()}
        inferred = self.output_types(node, proto, read, types)
        node.outputs = [
            self.typed(name, inferred.get(name, onnx.TypeProto())) if name else None
            for name in proto.output
        ]
        self.values.update({value.name: value for value in node.writes()})
        if self.has_widened and not proto.domain:
            self.mark_halves(node, proto)
        if len(inferred) < len(node.writes()) or not self.add_native(node):
            node.inputs, node.engine = list(read.values()), Engine.REFERENCE
            node.function = Reference(proto, self.opsets, types)
            self.append(node)

    def widened(self, node: Node, read: dict[str, Value]) -> dict[str, Value]:
        """Halves become float32 for all but data movement, and for that where some already have."""
        if node.op == "CastLike" or "Sequence" in node.op or _has_subgraphs(node):
            # These depend on their inputs' declared types, so they get halves back.
            return {
                name: self.cast(x, self.halves[name]) if name in self.halves else x
                for name, x in read.items()
            }
        if needs_no_arithmetic(node.op) and self.halves.keys().isdisjoint(read):
            return read
        wide = {name: self.cast(x, FLOAT32) for name, x in read.items() if x.dtype in HALVES}
        self.has_widened |= bool(wide)
        return read | wide

    def mark_halves(self, node: Node, proto: onnx.NodeProto) -> None:
        """An output stands for a half if its schema gives it the type of an input that does."""
        schema, halves = schemas.schema_of(node.op, node.opset), {}
        kinds = schemas.constraints(schema.inputs, len(node.inputs))
        for kind, name, value in zip(kinds, proto.input, node.inputs, strict=True):
            if value is not None and value.dtype == FLOAT32:
                declared = self.halves.get(name, self.values[name].dtype)
                if declared is not None and declared in HALVES:
                    halves[kind] = declared
        kinds = schemas.constraints(schema.outputs, len(node.outputs))
        for kind, value in zip(kinds, node.outputs, strict=True):
            if value is not None and value.dtype == FLOAT32 and kind in halves:
                self.halves[value.name] = halves[kind]

    def output_types(
        self,
        node: Node,
        proto: onnx.NodeProto,
        read: dict[str, Value],
        types: dict[str, onnx.TypeProto],
    ) -> dict[str, onnx.TypeProto]:
        if node.op == "QLinearConcat":
            return dict.fromkeys(proto.output, self.type_of(_quantised_concat_part(node)))
        if node.op == "Slice" and _runs_back_to_an_open_end(node):
            return schemas.output_types(proto, self.opsets, types, {})  # or it would count as empty
        constants = {
            name: x.constant
            for name, x in read.items()
            if isinstance(x.constant, np.ndarray)
            and schemas.is_shape_like(x.constant.dtype, x.constant.shape)
        }
        return schemas.output_types(proto, self.opsets, types, constants)

    def add_native(self, node: Node) -> bool:
        """Adds the node, or what stands for it, unless only the reference can run it."""
        self.modernise(node)
        has_ends = node.inputs and node.outputs and None not in (node.inputs[0], node.outputs[0])
        if not has_ends or not is_numeric(node):
            return False
        if is_identity(node):
            self.values[node.result.name] = node.data
        elif assign_engine(node):
            self.append(node)
        else:
            return False
        return True

    def modernise(self, node: Node) -> None:
        """Rewrites old and indirect spellings, so that a rule need know only one."""
        names = _FORMER_ATTRIBUTES.get(node.op, ())
        if any(name in node.attributes for name in names):
            node.inputs += [_as_input(node, name) for name in names]
        elif node.op == "CastLike":
            node.op, node.inputs = "Cast", node.inputs[:1]
        elif node.op in ("SequenceConstruct", "SequenceEmpty"):
            self.sequences[node.result] = node.reads()
        elif node.op == "SequenceInsert" and node.data in self.sequences and node.input(2) is None:
            self.sequences[node.result] = [*self.sequences[node.data], node.reads()[1]]
        elif node.op == "ConcatFromSequence" and self.sequences.get(node.data):
            node.inputs = list(self.sequences[node.data])

    def append(self, node: Node) -> None:
        """Appends a node to run, unless it can be folded now."""
        reads, writes = node.reads(), node.writes()
        runs_on_host = node.function is not None or needs_no_arithmetic(node.op)
        can_fold = runs_on_host and not node.op.startswith(_RANDOM) and not _has_subgraphs(node)
        if can_fold and all(value.constant is not None for value in reads):
            self.define(writes, _folded(node))
            return
        is_static = node.op in ("Shape", "Size") or all(value.is_static for value in reads)
        if is_static and can_fold and is_numeric(node):
            node.engine = Engine.SHAPES
            for value in writes:
                value.is_static = True
        self.nodes.append(node)

    def define(self, values: Sequence[Value], constants: Sequence[Any]) -> None:
        for value, constant in zip(values, constants, strict=True):
            value.constant, value.is_static = constant, True
            if isinstance(constant, np.ndarray):
                value.dtype, value.rank = constant.dtype, constant.ndim
                self.folded_bytes += constant.nbytes
        check_memory(self.folded_bytes, "folding the model's constants")

    def cast(self, value: Value, dtype: DType) -> Value:
        if (value, dtype) not in self.casts:
            self.casts[value, dtype] = result = Value(value.name, dtype, value.rank)
            self.append(Node("Cast", f"{value.name} as {dtype}", [value], [result]))
        return self.casts[value, dtype]


def _has_subgraphs(node: Node) -> bool:
    return any(isinstance(value, onnx.GraphProto) for value in node.attributes.values())


def _runs_back_to_an_open_end(node: Node) -> bool:
    ends, steps = (np.ravel(node.constant(position)).tolist() for position in (2, 4))
    return any(
        end in OPEN_ENDS and step and step < 0 for end, step in zip(ends, steps, strict=False)
    )


def _as_input(node: Node, attribute: str) -> Value | None:
    if (given := node.attributes.get(attribute)) is None:
        return None
    dtype: DTypeLike | None = np.int64
    if attribute == "scales":
        dtype = FLOAT32
    elif isinstance(given, float):
        dtype = node.data.dtype
    return Value.of(attribute, np.array(given, dtype))


def _folded(node: Node) -> Sequence[Any]:
    if node.function is not None:
        return node.function(*(value.constant for value in node.reads()))
    return [view.values() for view in fold(node, {value: value.view for value in node.reads()})]


def _quantised_concat_part(node: Node) -> Value:
    """The first part of a QLinearConcat, which ONNX has no schema to check."""
    kinds = [value and value.dtype for value in node.inputs]
    stored = kinds[1] if len(kinds) >= 5 else None
    expected = [FLOAT32, stored] + [stored, FLOAT32, stored] * (len(kinds) // 3)
    if (
        str(stored) not in ("uint8", "int8")
        or list(map(str, kinds)) != list(map(str, expected))
        or not isinstance(node.attributes.get("axis"), int)
    ):
        raise ModelError(
            "expected an axis, a scale and an 8-bit zero point, then each part with its own"
        )
    return node.reads()[2]
