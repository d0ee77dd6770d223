"""The ONNX nodes of a graph under construction, each checked as it is added."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from abut.frontends.builder.operands import result_quant, typed_numbers
from abut.frontends.onnx.importer import import_model
from abut.frontends.onnx.reading import Content
from abut.frontends.onnx.schemas import constraints, port_of, schema_of, tensor_type
from abut.ir.errors import ArgumentError, ModelError, UnsupportedError
from abut.ir.joining import normalize_axis
from abut.ir.network import Engine, Node, blamed_on
from abut.ir.spec import FLOAT32, Array, Quant, Shape, Spec
from abut.ir.view import View
from abut.operators.application import NeedsHost, apply_rules
from abut.operators.scope import Scope
from abut.passes.stages import known_inputs

OPSET, _IR_VERSION = 21, 10
_LARGEST_INLINE = 1024  # larger constants are checked by their shapes alone

DraftAxis: TypeAlias = int | str
Input: TypeAlias = "Tensor | ArrayLike"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of a graph."""

    graph: Draft
    name: str
    spec: Spec

    __array_ufunc__ = None  # so that an array on the left defers to the operators below

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}: {self.spec}>"

    def __add__(self, other: Input) -> Tensor:
        return self.graph.op("Add", self, other)

    def __sub__(self, other: Input) -> Tensor:
        return self.graph.op("Sub", self, other)

    def __mul__(self, other: Input) -> Tensor:
        return self.graph.op("Mul", self, other)

    def __truediv__(self, other: Input) -> Tensor:
        return self.graph.op("Div", self, other)

    def __rsub__(self, other: Input) -> Tensor:
        return self.graph.op("Sub", other, self)

    def __rtruediv__(self, other: Input) -> Tensor:
        return self.graph.op("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class GraphNode(NamedTuple):
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def to_onnx(self) -> onnx.NodeProto:
        return helper.make_node(self.op, self.inputs, self.outputs, self.name, **self.attributes)


class Draft:
    def __init__(self) -> None:
        self._specs: dict[str, Spec] = {}
        self._nodes: dict[str, GraphNode] = {}
        self._constants: dict[str, Array] = {}
        self._known: dict[str, Array] = {}  # the constants, and what follows from them and shapes
        self._inputs: dict[str, tuple[int | str, ...]] = {}
        self._outputs: dict[str, str] = {}
        self._has_fixed_shapes = True

    @property
    def nodes(self) -> list[GraphNode]:
        return list(self._nodes.values())

    def __getitem__(self, name: str) -> Tensor:
        """A value by its name, which is how a copy's values are found."""
        return Tensor(self, name, self._specs[name])

    def copy(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(part) for name, part in vars(self).items()})
        return twin

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DTypeLike = FLOAT32,
        quant: Quant | None = None,
        *,
        free: Mapping[Any, str] | None = None,
    ) -> Tensor:
        """`free` names the axes that may have other sizes when the graph runs."""
        spec, sizes = Spec(shape, dtype, quant), list[int | str](shape)
        for axis, label in (free or {}).items():
            if not isinstance(label, str) or not label:
                raise ArgumentError(f"free has {label!r} for axis {axis!r}; expected a name")
            sizes[self._axis(axis, len(sizes))], self._has_fixed_shapes = label, False
        self._specs[self._claim(name)], self._inputs[name] = spec, tuple(sizes)
        return self[name]

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Without a `dtype`, float64 becomes float32."""
        array, name = np.array(values, dtype), self._fresh("constant")
        array = array.astype(FLOAT32) if dtype is None and array.dtype == np.float64 else array
        self._specs[name] = Spec(array.shape, array.dtype)
        self._constants[name] = self._known[name] = array
        return self[name]

    def output(self, x: Tensor, name: str | None = None) -> None:
        value = self.tensor(x).name
        if name in self._outputs or (name is None and value in self._outputs):
            raise ArgumentError(f"the graph has an output {name or value!r} already")
        self._outputs[value if name in (None, value) else self._claim(name or "")] = value

    def op(
        self, op: str, *inputs: Input | None, name: str | None = None, **attributes: Any
    ) -> Tensor:
        """Adds any ONNX operator. Arrays and numbers among the inputs become constants."""
        return self.multiple(op, 1, *inputs, name=name, **attributes)[0]

    def multiple(
        self, op: str, count: int, *inputs: Input | None, name: str | None = None, **attributes: Any
    ) -> list[Tensor]:
        """Adds an ONNX operator that has `count` outputs."""
        name = self._fresh(op) if name is None else self._claim(name)
        given = {key: value for key, value in attributes.items() if value is not None}
        with blamed_on(Node(op, name, [], [])):
            schema = schema_of(op, OPSET)
            tensors = self._operands(schema, inputs)
            quant = result_quant(schema, _specs_of(tensors), given)
        outputs = [name] if count == 1 else [self._claim(f"{name}:{i}") for i in range(count)]
        names = tuple("" if x is None else x.name for x in tensors)
        node, kinds = (
            GraphNode(name, op, names, tuple(outputs), given),
            constraints(schema.outputs, count),
        )
        for output, kind, view in zip(outputs, kinds, self._infer(node), strict=True):
            self._specs[output] = Spec(view.shape, view.dtype, quant if kind == kinds[0] else None)
            if view.buffer.constant is not None:
                self._known[output] = view.values()
        self._nodes[name] = node
        return [self[output] for output in outputs]

    def tensor(self, x: Input) -> Tensor:
        """`x` if it is a value of this graph, or else a new constant."""
        if not isinstance(x, Tensor):
            return self.constant(x)
        if x.graph is not self:
            raise ArgumentError(
                f"{x.name!r} belongs to another graph; a copy has it as graph[name]"
            )
        return x

    def to_onnx(self) -> onnx.ModelProto:
        if not self._outputs:
            raise ModelError("the graph has no outputs; mark one with output()")
        nodes, outputs = [node.to_onnx() for node in self._nodes.values()], []
        for name, value in self._outputs.items():
            spec = self._specs[value]
            shape = spec.shape if self._has_fixed_shapes else (None,) * len(spec.shape)
            outputs.append(helper.make_value_info(name, tensor_type(spec.dtype, shape)))
            if name != value:
                nodes.append(helper.make_node("Identity", [value], [name], name))
        used = {*self._outputs.values(), *(name for node in self.nodes for name in node.inputs)}
        constants = {name: array for name, array in self._constants.items() if name in used}
        return self._model(nodes, self._inputs, outputs, constants)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes standard ONNX."""
        onnx.save(self.to_onnx(), path, format="protobuf")

    def _operands(self, schema: OpSchema, inputs: Sequence[Input | None]) -> list[Tensor | None]:
        numbers: dict[int, Any] = {n: x for n, x in enumerate(inputs) if type(x) in (int, float)}
        tensors = [
            None if x is None or n in numbers else self.tensor(x) for n, x in enumerate(inputs)
        ]
        for position, array in typed_numbers(schema, numbers, _specs_of(tensors)).items():
            tensors[position] = self.constant(array, array.dtype)
        return tensors

    def _axis(self, axis: DraftAxis, rank: int) -> int:
        if not isinstance(axis, int | np.integer):
            raise ArgumentError(f"axis is {axis!r}; expected a whole number or an axis's name")
        return normalize_axis(axis, rank)

    def _free_axes(self, tensors: Sequence[Tensor]) -> set[int]:
        """The axes along which ONNX cannot prove that each tensor keeps its size at run time."""
        if self._has_fixed_shapes:
            return set()
        inline = {name: x for name, x in self._constants.items() if x.size <= _LARGEST_INLINE}
        large = {name: x.shape for name, x in self._constants.items() if name not in inline}
        model = self._model(
            [node.to_onnx() for node in self.nodes], self._inputs | large, [], inline
        )
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        shapes = {x.name: port_of(x.name, x.type).shape for x in (*graph.input, *graph.value_info)}
        return {
            axis
            for x in tensors
            if x.name not in self._constants
            for axis, size in enumerate(x.shape)
            if (shape := shapes.get(x.name)) is None or shape[axis] != size
        }

    def _with_quant(self, x: Tensor, quant: Quant | None) -> Tensor:
        self._specs[x.name] = replace(x.spec, quant=quant)
        return self[x.name]

    def _is_taken(self, name: str) -> bool:
        return name in self._specs or name in self._nodes or name in self._outputs

    def _claim(self, name: str) -> str:
        if not name or self._is_taken(name):
            raise ArgumentError(f"the name {name!r} is empty or taken; expected a new one")
        return name

    def _fresh(self, stem: str) -> str:
        name = f"{stem}_{len(self._specs)}"
        return self._fresh(name) if self._is_taken(name) else name

    def _model(
        self,
        nodes: list[onnx.NodeProto],
        inputs: Mapping[str, tuple[int | str, ...]],
        outputs: list[onnx.ValueInfoProto],
        constants: Mapping[str, Array],
    ) -> onnx.ModelProto:
        ports = [
            helper.make_value_info(name, tensor_type(self._specs[name].dtype, shape))
            for name, shape in inputs.items()
        ]
        tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        graph = helper.make_graph(nodes, "graph", ports, outputs, tensors)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="abut"
        )

    def _infer(self, node: GraphNode) -> list[View]:
        """Takes the node through the very checks and rules that loading it will."""
        read = [name for name in node.inputs if name]
        inline = {
            name: self._known[name]
            for name in read
            if name in self._known and self._known[name].size <= _LARGEST_INLINE
        }
        shapes = {name: self._specs[name].shape for name in read if name not in inline}
        outputs = list(map(helper.make_empty_tensor_value_info, node.outputs))
        model = self._model([node.to_onnx()], shapes, outputs, {})
        network = import_model(Content(model, inline)).network
        views = {x: View.dense(shapes[x.name], self._specs[x.name].dtype) for x in network.inputs}
        for part in network.nodes:
            if not all(x.is_static for x in known_inputs(part)):
                raise UnsupportedError(
                    f"node {node.name!r} takes a shape from run-time data; a Graph cannot"
                )
            if part.function is None or part.engine is Engine.SHAPES:
                try:
                    if part.engine is Engine.CONTROL:
                        raise NeedsHost
                    apply_rules(Scope(), [part], views)
                except NeedsHost:
                    raise UnsupportedError(
                        f"node {node.name!r} has shapes that only a run can tell; a Graph cannot"
                    ) from None
                continue
            # Its shapes may depend on data, so it is run on zeros to get an example.
            self._has_fixed_shapes = False
            arrays = (
                np.zeros(views[x].shape, x.dtype) if x in views else x.constant
                for x in part.reads()
            )
            with blamed_on(part):
                results = [View.dense(x.shape, x.dtype) for x in part.function(*arrays)]
            views.update(zip(part.writes(), results, strict=True))
        return [views.get(value) or value.view for value in network.outputs]


def _specs_of(tensors: Sequence[Tensor | None]) -> list[Spec | None]:
    return [None if x is None else x.spec for x in tensors]
