"""Turns an ONNX model into a network: checks each node, picks its engine, and folds constants."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from abut.core.errors import ModelError, UnsupportedError
from abut.core.formula import Formula, Symbol
from abut.core.spec import FLOAT32, Array, DType
from abut.graph import schemas
from abut.graph.limits import check_memory
from abut.graph.network import Engine, Network, Node, Port, Value, blamed_on
from abut.graph.operators import FORMULAS, RULES, host
from abut.graph.operators.quantisation import is_plain_linear, linear_formula
from abut.graph.ordering import named_in_order
from abut.graph.passes.sizes import fold
from abut.graph.reading import Content
from abut.graph.reference import Reference

OLDEST_OPSET = 7
_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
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


def _is_numeric(value: Value) -> bool:
    return value.is_kind("biufc") or value.dtype in _HALVES


class _Importer:
    def __init__(self, opsets: dict[str, int], weights: dict[str, Array]) -> None:
        self.opsets = opsets
        self.values = {name: Value.of(name, array) for name, array in weights.items()}
        self.types: dict[Value, onnx.TypeProto] = {}
        self.sequences: dict[Value, list[Value]] = {}
        self.casts: dict[tuple[Value, DType], Value] = {}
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
        if any(value.dtype in _HALVES for value, _ in self.casts):
            network.notes.append("16-bit floats are computed in float32")
        if any(node.op_type == "DequantizeLinear" for node in graph.node):
            network.notes.append("quantised operators are computed in float32")
        return network

    def output(self, port: Port) -> tuple[Port, Value]:
        if port.name not in self.values:
            raise ModelError("an output of the model has no name")
        value = self.values[port.name]
        if port.dtype is not None and port.dtype in _HALVES and value.dtype == FLOAT32:
            value = self.cast(value, port.dtype)
        if port.dtype is not None and value.dtype is not None and port.dtype != value.dtype:
            raise ModelError(f"output {port.name!r} is declared {port.dtype}, but is {value.dtype}")
        return Port(
            port.name, port.dtype if value.dtype is None else value.dtype, port.shape
        ), value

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
        if len(inferred) < len(node.writes()) or not self.add_native(node):
            node.inputs, node.engine = list(read.values()), Engine.REFERENCE
            node.function = Reference(proto, self.opsets, types)
            self.append(node)

    def widened(self, node: Node, read: dict[str, Value]) -> dict[str, Value]:
        """Halves become float32 for all but data movement, and for that where some already have."""
        rule = RULES.get(node.op)
        is_movement = (
            rule is not None and rule.any_type and "Quantize" not in node.op
        ) or node.op == "Identity"
        if is_movement and all(value.dtype != FLOAT32 for value in read.values()):
            return read
        return {
            name: self.cast(x, FLOAT32) if x.dtype in _HALVES else x for name, x in read.items()
        }

    def output_types(
        self,
        node: Node,
        proto: onnx.NodeProto,
        read: dict[str, Value],
        types: dict[str, onnx.TypeProto],
    ) -> dict[str, onnx.TypeProto]:
        if node.op == "QLinearConcat":
            return dict.fromkeys(proto.output, self.type_of(_quantised_concat_part(node)))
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
        if (
            not all(map(_is_numeric, node.reads() + node.writes()))
            or not node.inputs
            or not node.outputs
            or None in (node.inputs[0], node.outputs[0])
        ):
            return False
        if _is_identity(node):
            self.values[node.result.name] = node.data
            return True
        rule, is_static = RULES.get(node.op), all(value.is_static for value in node.reads())
        if is_static and host.serves(node):
            node.function = functools.partial(host.run, node)
        elif is_static:
            if rule is None or not rule.any_type or not rule.serves(node) or "Q" in node.op:
                return False
        elif (formula := _formula(node)) is not None:
            node.formula, node.inputs = formula, list(node.reads())
            if "Quantize" in node.op:
                node.inputs[1:] = [
                    Value.of(x.name, x.constant.reshape(()).astype(FLOAT32))
                    for x in node.reads()[1:]
                ]
        elif (
            node.op == "BatchNormalization"
            and RULES[node.op].serves(node)
            and self.add_batch_norm(node)
        ):
            return True
        elif rule is None or not rule.serves(node):
            if not host.serves(node):
                return False
            node.engine, node.function = Engine.NUMPY, functools.partial(host.run, node)
        self.append(node)
        return True

    def modernise(self, node: Node) -> None:
        """Rewrites old and indirect spellings, so that a rule need know only one."""
        names = _FORMER_ATTRIBUTES.get(node.op, ())
        if any(name in node.attributes for name in names):
            for name, given in zip(names, map(node.attributes.get, names), strict=True):
                dtype = node.data.dtype if isinstance(given, float) else None
                node.inputs.append(
                    None
                    if given is None
                    else Value.of(name, np.array(given, dtype if given != [] else np.int64))
                )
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
        is_repeatable = not node.op.startswith(_RANDOM) and not any(
            isinstance(value, onnx.GraphProto) for value in node.attributes.values()
        )
        if is_repeatable and all(value.constant is not None for value in reads):
            self.define(writes, _folded(node))
            return
        is_static = node.op in ("Shape", "Size") or all(value.is_static for value in reads)
        if is_static and is_repeatable and all(map(_is_numeric, reads + writes)):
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

    def add_batch_norm(self, node: Node) -> bool:
        """With constant parameters it is a product and a sum, which fuse and fold as such."""
        parameters, rank = [node.constant(position) for position in range(1, 5)], node.data.rank
        if (
            not rank
            or rank < 2
            or any(
                x is None or x.ndim != 1 or x.shape != parameters[0].shape or x.size == 1
                for x in parameters
            )
        ):
            return False
        scale, bias, mean, variance = (
            x.astype(np.float64).reshape(-1, *[1] * (rank - 2)) for x in parameters
        )
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            factor, offset = factor.astype(FLOAT32), (bias - mean * factor).astype(FLOAT32)
        scaled = Value(f"{node.name} scaled", FLOAT32, rank)
        self.nodes.append(arithmetic("Mul", scaled.name, node.data, factor, scaled))
        self.nodes.append(arithmetic("Add", node.name, scaled, offset, node.result))
        return True


def arithmetic(op: str, name: str, x: Value, constant: Array, result: Value) -> Node:
    formula = Formula.of(Symbol.__mul__ if op == "Mul" else Symbol.__add__, 2)
    return Node(op, name, [x, Value.of(name, constant)], [result], formula=formula)


def _folded(node: Node) -> Sequence[Any]:
    if node.function is not None:
        return node.function(*(value.constant for value in node.reads()))
    return [view.values() for view in fold(node, {value: value.view for value in node.reads()})]


def _is_identity(node: Node) -> bool:
    if node.op == "Dropout":
        training = np.False_ if node.input(2) is None else node.constant(2)
        return training is not None and not training.any() and len(node.writes()) == 1
    return node.op == "Identity" or (node.op == "Cast" and node.data.dtype == node.result.dtype)


def _formula(node: Node) -> Formula | None:
    """What an elementwise node does, if it is done in float32."""
    if node.op in ("QuantizeLinear", "DequantizeLinear"):
        is_per_tensor = all(
            x.constant is not None and x.constant.size == 1 for x in node.reads()[1:]
        )
        return linear_formula(node) if is_per_tensor and is_plain_linear(node) else None
    is_real = all(value.dtype == FLOAT32 or value.is_kind("biu") for value in node.reads())
    if node.op not in FORMULAS or node.result.dtype != FLOAT32 or not is_real:
        return None

    def write(*symbols: Symbol) -> Symbol:
        given = iter(symbols)
        return FORMULAS[node.op](node, *(value and next(given) for value in node.inputs))

    return Formula.of(write, len(node.reads()))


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
