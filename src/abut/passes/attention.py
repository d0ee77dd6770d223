"""Finds attention among what exporters write, after elementwise nodes have been fused."""

from __future__ import annotations

from typing import NamedTuple

from abut.ir.formula import IDENTITY, Formula, Symbol, select
from abut.ir.network import Engine, Network, Node, NodeChain, Value
from abut.ir.operations import EmptyRows
from abut.ir.spec import FLOAT32

_NO_ARITHMETIC = NodeChain(IDENTITY, ())
_PRODUCT = Formula.of(Symbol.__mul__, 2)


class _Operand(NamedTuple):
    """Queries, keys or values, taken from before the nodes that attention absorbs."""

    value: Value
    shape: Value | None = None  # of a Reshape after an Expand, which repeats shared heads
    allows_zero: int = 0
    perm: list[int] | None = None
    factor: Value | None = None
    is_factor_last: bool = False  # it comes after the transposition


def fuse_attention(network: Network) -> None:
    readers = network.sole_readers()
    makers = {
        x: node for node in network.nodes for x in node.writes() if node.engine is Engine.KERNEL
    }
    for softmax in network.nodes:
        if (
            softmax.op != "Softmax"
            or softmax.result.dtype != FLOAT32
            or not _is_along_keys(softmax)
        ):
            continue
        first, last = makers.get(softmax.data), readers.get(softmax.result)
        if first is None or last is None or readers.get(softmax.data) is not softmax:
            continue
        empty_rows = _empty_rows(softmax.after)
        if first.op == last.op == "MatMul" and last.data is softmax.result and empty_rows:
            _rewrite(last, first, empty_rows, makers)
    network.prune()


def _is_along_keys(softmax: Node) -> bool:
    rank = softmax.data.rank
    return softmax.attributes.get("axis", -1) in (-1, rank and rank - 1)


def _empty_rows(after: NodeChain | None) -> EmptyRows | None:
    """What a query that sees no key gives.

    None if the softmax has an epilogue other than the usual guard against NaN.
    """
    if after is None:
        return EmptyRows.NAN
    if len(after.operands) != 1 or (zero := after.operands[0].constant) is None:
        return None
    guard = Formula.of(lambda x, zero: select(~x.equals(x), zero, x), 2)
    is_guard = after.formula == guard and zero.size == 1 and zero.ndim <= 1 and zero.item() == 0
    return EmptyRows.ZEROS_FOR_NAN if is_guard else None


def _rewrite(last: Node, first: Node, empty_rows: EmptyRows, makers: dict[Value, Node]) -> None:
    """Turns the second product into the Attend node. It keeps its own epilogue."""
    (queries, keys), values = first.reads()[:2], _shared(_Operand(last.reads()[1]), makers)
    q, k = _unscaled(_Operand(queries), makers), _keys(keys, makers)
    formula, operands = first.after or _NO_ARITHMETIC
    last.op = "Attend"
    last.inputs = [q.value, *k[:2], *values[:2], q.factor, k.factor, *operands]
    last.attributes = {"perm": k.perm, "scoring": formula, "empty_rows": empty_rows}
    last.attributes["allow_zeros"] = (k.allows_zero, values.allows_zero)
    last.attributes["is_factor_last"] = k.is_factor_last


def _keys(value: Value, makers: dict[Value, Node]) -> _Operand:
    found = _unscaled(_Operand(value), makers)
    node = makers.get(found.value)
    if node is not None and node.op == "Transpose" and "perm" in node.attributes:
        is_scaled = found.factor is not None
        found = found._replace(
            value=node.data, perm=node.attributes["perm"], is_factor_last=is_scaled
        )
        found = found if is_scaled else _unscaled(found, makers)
    return _shared(found, makers)


def _unscaled(operand: _Operand, makers: dict[Value, Node]) -> _Operand:
    """Absorbs a constant factor. Scaling the keys themselves would take a pass over the cache."""
    node = makers.get(operand.value)
    if node is None or node.formula != _PRODUCT or not node.reads()[1].is_static:
        return operand
    return operand._replace(value=node.data, factor=node.reads()[1])


def _shared(operand: _Operand, makers: dict[Value, Node]) -> _Operand:
    """Absorbs the Expand and the Reshape that repeat the heads of grouped-query attention."""
    node = makers.get(operand.value)
    if node is None or node.op != "Reshape":
        return operand
    source = makers.get(node.data)
    is_repeat = source is not None and source.op == "Expand"
    own = {"shape": node.reads()[1], "allows_zero": node.attributes.get("allowzero", 0)}
    return operand._replace(value=node.data, **own) if is_repeat else operand
