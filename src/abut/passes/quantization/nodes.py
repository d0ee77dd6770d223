"""Reads and writes the conversions between stored integers and real numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from abut.ir.formula import Formula, Symbol
from abut.ir.network import Network, Node, Value
from abut.ir.spec import BYTES, FLOAT32, Array
from abut.operators.quantization import dequantize


class Bytes(NamedTuple):
    """Stored bytes, and what they mean."""

    stored: Value
    scale: float
    zero: int

    @property
    def meaning(self) -> tuple[object, float, int]:
        return self.stored.dtype, self.scale, self.zero


def bytes_of(node: Node | None, op: str) -> Bytes | None:
    """What a Dequantize reads or a Quantize writes, if it has one constant, positive scale."""
    if node is None or node.op != op:
        return None
    stored, real = (node.result, node.data) if op == "Quantize" else (node.data, node.result)
    scale, zero, *_ = (*(value.constant for value in node.reads()[1:]), 0)
    if stored.dtype not in BYTES or real.dtype != FLOAT32 or scale is None or zero is None:
        return None
    is_plain = np.ndim(scale) == 0 and 0 < scale < np.inf
    return Bytes(stored, float(scale), int(zero)) if is_plain else None


def makers_of(network: Network) -> dict[Value | None, Node]:
    return {value: node for node in network.nodes for value in node.writes()}


def elementwise(
    op: str, name: str, function: Callable[..., Symbol], result: Value, *inputs: Any
) -> Node:
    """Inputs that are no values become float32 constants."""
    values = [x if isinstance(x, Value) else Value.of(op, np.array(x, FLOAT32)) for x in inputs]
    return Node(op, name, list(values), [result], formula=Formula.of(function, len(values)))


def dequantizing(
    name: str, result: Value, stored: Value, scale: Array | float, zero: Array | int
) -> Node:
    return elementwise(
        "Dequantize", name, lambda *x: dequantize(*x, dtype=FLOAT32), result, stored, scale, zero
    )


def install(network: Network, nodes: list[Node]) -> None:
    """Makes these the network's nodes, less the needless ones, each with a name of its own."""
    old = set(network.nodes)
    network.nodes = nodes
    network.prune()
    names = {node.name for node in network.nodes if node in old}
    for node in network.nodes:
        while node not in old and node.name in names:
            node.name += "'"
        names.add(node.name)
