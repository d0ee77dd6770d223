"""Puts one network together, node by node: picks each one's engine, and folds constants."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from abut.compute.halves import HALVES
from abut.interop.store import Keep, release
from abut.ir.dtypes import DType
from abut.ir.errors import ModelError, ShapeError, UnsupportedError
from abut.ir.formula import Formula, Symbol
from abut.ir.network import Engine, Network, Node, Value
from abut.ir.spec import BYTES, FLOAT32
from abut.operators import OPERATORS, numpy_calls
from abut.operators.application import SHAPE_READERS, folded_node
from abut.operators.limits import MOST_NESTING, check_memory
from abut.operators.quantization import WIDENINGS
from abut.operators.registry import Kind, Operator

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
# These take strings on the host, since they only move or compare elements. On a device they need
# types that it computes with, so they are not marked `moves`.
_TAKE_STRINGS = ("Equal", "OneHot", "ScatterElements", "ScatterND", "Where")


def is_half(value: Value) -> bool:
    return value.dtype is not None and value.dtype in HALVES


def is_computable(value: Value) -> bool:
    return value.is_kind("biuf") or is_half(value)


@dataclass
class ImportState:
    """What all the networks of a model share while it is imported."""

    keep: Keep
    product_types: set[DType | None] = field(default_factory=set)  # as the file has them
    folded_bytes: int = 0
    names: Counter[str] = field(default_factory=Counter)
    waiting: dict[Value, Node] = field(default_factory=dict)  # weights that are not widened yet


class Assembler:
    """Builds one network.

    16-bit floats are moved as they are, but computed in float32. Each such result keeps a float32
    twin, which later arithmetic reads instead.
    """

    def __init__(self, outer: Assembler | ImportState) -> None:
        self.state: ImportState = outer if isinstance(outer, ImportState) else outer.state
        self.depth: int = 0 if isinstance(outer, ImportState) else outer.depth + 1
        if self.depth > MOST_NESTING:
            raise UnsupportedError(f"subgraphs nest deeper than the limit of {MOST_NESTING}")
        self.nodes: list[Node] = []
        self.inputs: list[Value] = []
        self.captures: dict[Value, Value] = {}  # the input that stands for each outer value
        self._own: set[Value] = set()
        self._twins: dict[Value, Value] = {}
        self._widened: dict[Value, Value] = {}

    def input(self, value: Value) -> Value:
        self.inputs.append(value)
        self._own.add(value)
        return value

    def own(self, value: Value) -> Value:
        """`value`, or an input in its place if it belongs to a network around this one."""
        if value in self._own or value.constant is not None:
            return value
        # A weight is widened again in the body, so that it is a constant there too.
        if (maker := self.state.waiting.get(value)) is not None:
            self._append(replace(maker, outputs=[twin := replace(value)]), True)
            return twin
        if value not in self.captures:
            inner = Value(value.name, value.dtype, value.rank, is_static=value.is_static)
            self.captures[value] = inner
            self._own.add(inner)
        return self.captures[value]

    def network(self, outputs: Sequence[Value]) -> Network:
        """The finished network. The caller adds the inputs for captured values."""
        network = Network(list(self.inputs), list(map(self.own, outputs)), self.nodes)
        network.prune()
        return network

    def one(
        self, op: str, name: str, *inputs: Value | None, like: Value, **attributes: Any
    ) -> Value:
        """Adds a node whose one output has the type and the rank of `like`."""
        output = Value(name, like.dtype, like.rank)
        self.add(Node(op, name, list(inputs), [output], attributes))
        return output

    def cast(self, value: Value, dtype: DType | None, name: str = "") -> Value:
        """Both types must be ones that `is_computable` accepts."""
        value = self.own(value)
        if value.dtype == dtype:
            return value
        if is_half(value):
            return self.cast(self._wide(value), dtype, name)
        like = Value(value.name, dtype, value.rank)
        op = "Convert" if is_half(like) else "Cast"
        return self.one(op, name or f"{value.name} as {dtype}", value, like=like)

    def add(self, node: Node) -> None:
        """Takes a node of one of abut's operators, whose outputs have their types."""
        operator = OPERATORS[node.op]
        node.inputs = [value and self.own(value) for value in node.inputs]
        self._check_types(node, operator)
        if node.op in _PRODUCTS and not node.data.is_kind("iu"):
            self.state.product_types.add(node.data.dtype)
        halves = self._widen(node, operator)
        asked = {"op": node.op, "dtype": (node.writes() or [node.data])[0].dtype}
        given = asked | {"outputs": len(node.outputs)}
        node.attributes |= {name: given[name] for name in operator.keywords.intersection(given)}
        if operator.kind is Kind.FORMULA:
            _write_formula(node, operator)
        values = node.reads() + node.writes()
        if operator.kind is Kind.HOST:
            self.add_host(
                node,
                functools.partial(numpy_calls.call, replace(node)),
                Engine.NUMPY,
                operator.folds,
            )
        elif not node.bodies and not all(value.is_numeric for value in values):
            self.add_host(
                node, functools.partial(numpy_calls.move_strings, replace(node)), Engine.NUMPY
            )
        else:
            parts = [part for body in node.bodies for part in body.nodes]
            if any(part.engine.is_host for part in parts) or not all(x.is_numeric for x in values):
                node.engine = Engine.CONTROL
            self._append(node, operator.folds)
        for half, twin in halves.items():
            self._twins[half] = twin
            name = f"{node.name} as {half.dtype}"
            self._append(Node("Convert", name, [twin], [half], {"dtype": half.dtype}), True)

    def add_host(
        self, node: Node, function: Callable[..., Sequence[Any]], engine: Engine, folds: bool = True
    ) -> None:
        node.inputs = [value and self.own(value) for value in node.inputs]
        node.function, node.engine = function, engine
        self._append(node, folds and all(value.dtype is not None for value in node.writes()))

    def _check_types(self, node: Node, operator: Operator) -> None:
        for value in node.reads() + node.writes():
            if value.dtype is None:
                is_served = operator.moves and (operator.kind is Kind.HOST or bool(node.bodies))
            else:
                takes_strings = not value.is_numeric and node.op in _TAKE_STRINGS
                is_served = operator.moves or takes_strings or is_computable(value)
            if not is_served:
                raise UnsupportedError(f"abut cannot run it with {value.dtype or 'no tensor type'}")

    def _wide(self, half: Value) -> Value:
        if half not in self._twins and half not in self._widened:
            self._widened[half] = wide = Value(half.name, FLOAT32, half.rank)
            name = f"{half.name} as {FLOAT32}"
            self._append(Node("Convert", name, [half], [wide], {"dtype": FLOAT32}), True)
        return self._twins.get(half) or self._widened[half]

    def _widen(self, node: Node, operator: Operator) -> dict[Value, Value]:
        """Makes a 16-bit node compute in float32, unless it only moves. Gives the twins."""
        keeps_types = operator.kind is Kind.HOST or node.bodies or "dtype" in operator.keywords
        if operator.moves and (keeps_types or self._twins.keys().isdisjoint(node.reads())):
            return {}
        node.inputs = [self._wide(x) if x and is_half(x) else x for x in node.inputs]
        twins = {x: Value(x.name, FLOAT32, x.rank) for x in node.writes() if is_half(x)}
        node.outputs = [x and twins.get(x, x) for x in node.outputs]
        return twins

    def _append(self, node: Node, folds: bool) -> None:
        """Appends a node to run, unless it can be folded now."""
        reads, writes, names = node.reads(), node.writes(), self.state.names
        self._own.update(writes)
        is_constant = folds and all(value.constant is not None for value in reads)
        if is_constant and _is_weight(node):
            node.result.shape, self.state.waiting[node.result] = node.data.constant.shape, node
        elif is_constant:
            try:
                self._define(writes, folded_node(node))
                for value in reads:
                    release(value.constant)
                return
            except (ModelError, ShapeError):
                if self.depth == 0:  # in a body, it is a mistake only if the body runs
                    raise
        is_static = node.op in SHAPE_READERS or all(value.is_static for value in reads)
        if folds and is_static and all(value.is_numeric for value in reads + writes):
            node.engine = Engine.SHAPES
            for value in writes:
                value.is_static = True
        while node.name in names:
            names[node.name] += 1
            node.name = f"{node.name}#{names[node.name]}"
        names[node.name] = 1
        self.nodes.append(node)

    def _define(self, values: Sequence[Value], constants: Sequence[Any]) -> None:
        for value, constant in zip(values, constants, strict=True):
            self.state.folded_bytes += constant.nbytes
            check_memory(self.state.folded_bytes, "folding the model's constants")
            value.constant, value.is_static = self.state.keep(constant), True
            value.dtype, value.rank = constant.dtype, constant.ndim


def _is_weight(node: Node) -> bool:
    """Whether it dequantizes a matrix of bytes. That waits, as a product may take the bytes."""
    return node.op in WIDENINGS and node.data.dtype in BYTES and (node.data.rank or 0) > 1


def _write_formula(node: Node, operator: Operator) -> None:
    def write(*symbols: Symbol) -> Symbol:
        given = iter(symbols)
        inputs = (value and next(given) for value in node.inputs)
        result: Symbol = operator.function(*inputs, **node.attributes)
        return result

    node.formula, node.inputs = Formula.of(write, len(node.reads())), list(node.reads())
