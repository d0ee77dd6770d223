"""Shortens the arithmetic from stored integers to stored bytes.

Any function of one byte becomes a table, made with the file's own arithmetic. Scales, biases, norms
and sums become one multiply-add for each tensor that they read.
"""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from abut.ir.formula import Symbol, apply, clamp
from abut.ir.network import Engine, Network, Node, NodeChain, Value
from abut.ir.spec import BYTES, FLOAT32, INT32, TRANSLATION, Array
from abut.operators.folding import evaluate, type_range
from abut.operators.quantization import stored
from abut.passes.quantization.nodes import Bytes, bytes_of, elementwise, install

_MOST_TERMS = 4
_MEANS = ("AveragePool", "GlobalAveragePool", "ReduceMean")


class _Table(NamedTuple):
    source: Value
    entries: Array  # for each of the source's 256 bit patterns


class _Linear(NamedTuple):
    """A sum of tensors times constants, then clamped. Constants are float64, and broadcast."""

    terms: tuple[tuple[Value, Array], ...]
    offset: Array
    low: float = -np.inf
    high: float = np.inf

    @property
    def is_clamped(self) -> bool:
        return self.low > -np.inf or self.high < np.inf

    def times(self, factor: Array) -> _Linear:
        return _Linear(tuple((x, own * factor) for x, own in self.terms), self.offset * factor)


class _Rounded(NamedTuple):
    """Floats that can stand for stored bytes less their zero point."""

    place: int
    maker: Node
    written: Bytes


def requantize(network: Network) -> None:
    _unshare(network)
    with np.errstate(all="ignore"):
        _tabulate(network)
        _linearize(network)


def _unshare(network: Network) -> None:
    """Each reader widens bytes for itself, so that no floats are stored."""
    widenings: dict[Value | None, Node] = {}
    nodes = []
    for node in network.nodes:
        for place, value in enumerate(node.inputs):
            if value in widenings and node.op in _MEANS and node.engine is Engine.KERNEL:
                node.inputs[place], *operands = (widening := widenings[value]).reads()
                assert widening.formula is not None
                node.before = NodeChain(widening.formula, tuple(operands))
            elif value in widenings and node.is_elementwise:
                node.inputs[place] = own = replace(widenings[value].result)
                name = f"{widenings[value].name} for {node.name}"
                nodes.append(replace(widenings[value], name=name, outputs=[own]))
        nodes.append(node)
        is_widening = node.op == "Dequantize" and node.is_elementwise and node.data.dtype in BYTES
        if is_widening and all(value.constant is not None for value in node.reads()[1:]):
            widenings[node.result] = node
    install(network, nodes)


def _tabulate(network: Network) -> None:
    readers, tables, nodes = network.readers(), dict[Value, _Table](), list[Node]()
    for node in network.nodes:
        nodes.append(node)
        if not node.is_elementwise or not (table := _table(node, tables)):
            continue
        # Bytes that have several readers are stored anyway, so a new table starts from them.
        if node.result.dtype not in BYTES or len(readers[node.result]) == 1:
            tables[node.result] = table
        if node.result.dtype in BYTES and node.op == "Quantize":
            entries = Value.of("table", table.entries.view(TRANSLATION).reshape(()))
            function = functools.partial(_translated, dtype=table.entries.dtype)
            nodes[-1] = elementwise(
                "Requantize", node.name, function, node.result, table.source, entries
            )
            nodes[-1].rescales_for = node.rescales_for
    install(network, nodes)


def _translated(x: Symbol, table: Symbol, dtype: np.dtype[np.generic]) -> Symbol:
    return apply("translate", table, x).cast(dtype)


def _table(node: Node, tables: dict[Value, _Table]) -> _Table | None:
    sources, operands = set(), []
    for value in node.reads():
        if value.constant is not None and value.rank == 0:
            operands.append(value.constant)
        elif value in tables or (value.dtype in BYTES and node.op == "Dequantize"):
            own = _Table(value, np.arange(256, dtype=np.uint8).view(np.dtype(value.dtype)))
            source, entries = tables.get(value, own)
            sources.add(source)
            operands.append(entries)
        else:
            return None
    assert node.formula is not None
    return _Table(sources.pop(), evaluate(node.formula, operands)) if len(sources) == 1 else None


def _linearize(network: Network) -> None:
    uses = Counter(x for node in network.nodes for x in node.reads()) + Counter(network.outputs)
    known: dict[Value, _Linear] = {}
    rounded: dict[Value, _Rounded] = {}
    nodes: list[Node] = []
    for node in network.nodes:
        nodes.append(node)
        if not node.is_elementwise:
            continue
        if (written := bytes_of(node, "Quantize")) and node.data in known:
            linear = known[node.data]
            # Bytes that only this reads need not be narrowed and widened again. One tensor can be
            # so, since only its producer's kernel takes the rest of the work.
            if fresh := [rounded[x] for x, _ in linear.terms if x in rounded]:
                linear = _with_rounded(linear, latest := max(fresh))
                nodes.insert(-1, latest.maker)
            nodes[-1] = _requantizing(node.name, linear, written, is_stored=True)
            if uses[node.result] == 1:
                maker = _requantizing(node.name, linear, written, is_stored=False)
                rounded[node.result] = _Rounded(len(nodes), maker, written)
        elif uses[node.result] == 1 and (found := _linear(node, known)):
            known[node.result] = found
    install(network, nodes)


def _with_rounded(linear: _Linear, rounded: _Rounded) -> _Linear:
    _, maker, (old, _, zero) = rounded
    terms = tuple((maker.result if x is old else x, factor) for x, factor in linear.terms)
    return linear._replace(terms=terms, offset=linear.offset + dict(linear.terms)[old] * zero)


def _linear(node: Node, known: dict[Value, _Linear]) -> _Linear | None:
    if node.result.dtype != FLOAT32:
        return None
    constants = [x.constant.astype(np.float64) for x in node.reads() if x.constant is not None]
    parts = [known[x] for x in node.reads() if x in known]
    try:
        np.broadcast(0, *constants, *(part.offset for part in parts))
    except ValueError:
        return None  # the node's own rule names the shapes
    if not all(np.isfinite(constant).all() for constant in constants):
        return None
    if node.op == "Dequantize" and len(constants) == len(node.inputs) - 1:
        scale, zero, *_ = (*constants, 0)
        is_integer = node.data.dtype in (*BYTES, INT32) and node.data.constant is None
        return _Linear(((node.data, scale),), -zero * scale) if is_integer else None
    if not parts or len(parts) + len(constants) < len(node.inputs):
        return None
    if any(part.is_clamped for part in parts):
        return None
    if node.op == "Add":
        terms = tuple(term for part in parts for term in part.terms)
        offset = sum([part.offset for part in parts[1:]] + constants, parts[0].offset)
        return _Linear(terms, offset) if len(terms) <= _MOST_TERMS else None
    if node.op == "Mul" and constants:
        return parts[0].times(constants[0])
    if node.op in ("Relu", "Clip") and node.data in known and not any(x.ndim for x in constants):
        assert node.formula is not None
        ends = np.array([-np.inf, np.inf], FLOAT32)
        low, high = evaluate(node.formula, [ends, *(x.constant for x in node.reads()[1:])])
        return parts[0]._replace(low=float(low), high=float(high))
    return None


def _requantizing(name: str, linear: _Linear, written: Bytes, is_stored: bool) -> Node:
    """Gives the bytes, or else floats that are those less their zero point."""
    dtype = np.dtype(written.stored.dtype)
    least, most = (end - written.zero for end in type_range(dtype))
    low, high = (
        np.clip(np.rint(np.float32(end) / np.float32(written.scale)), least, most)
        for end in (linear.low, linear.high)
    )
    steps = linear.times(np.array(1 / written.scale))
    tensors, factors = zip(*steps.terms, strict=True)
    is_capped, count = high < most or not is_stored, len(tensors)

    def function(*inputs: Symbol) -> Symbol:
        total, low, high, zero = inputs[2 * count :]
        for x, factor in zip(inputs[:count], inputs[count:], strict=False):
            total = apply("multiply_add", x.cast(FLOAT32), factor, total)
        total = clamp(total, None, high) if is_capped else total
        if is_stored:
            return stored(total, low, zero, dtype)
        return apply("round", clamp(total, low, None))

    result = written.stored if is_stored else Value(name, FLOAT32, written.stored.rank)
    offset = np.broadcast_to(steps.offset, np.broadcast(steps.offset, *factors).shape)
    zero = Value.of("zero", np.array(written.zero, INT32))
    return elementwise(
        "Requantize", name, function, result, *tensors, *factors, offset, low, high, zero
    )
