"""Decides what runs a node: a formula, an operator's rule, NumPy, or only the reference."""

from __future__ import annotations

import functools

import ml_dtypes
import numpy as np

from abut.ir.formula import Formula, Symbol
from abut.ir.network import Engine, Node, Value
from abut.ir.spec import FLOAT32
from abut.operators import FORMULAS, RULES, host
from abut.operators.quantisation import is_plain_linear, linear_formula

HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
_LINEAR = ("QuantizeLinear", "DequantizeLinear")


def is_numeric(node: Node) -> bool:
    return all(x.is_kind("biufc") or x.dtype in HALVES for x in node.reads() + node.writes())


def needs_no_arithmetic(op: str) -> bool:
    """Whether it comes down to views and plain moves, of which a cast is one."""
    return op == "Identity" or (
        op in RULES and RULES[op].any_type and op not in (*_LINEAR, "QLinearConcat")
    )


def is_identity(node: Node) -> bool:
    if node.op == "Dropout":
        training = np.False_ if node.input(2) is None else node.constant(2)
        return training is not None and not training.any() and len(node.writes()) == 1
    return node.op == "Identity" or (node.op == "Cast" and node.data.dtype == node.result.dtype)


def assign_engine(node: Node) -> bool:
    """Makes the node ready to run, or gives False if abut has nothing for it."""
    has_rule = node.op in RULES and RULES[node.op].serves(node)
    # What needs no run-time data is folded on the host if it can be.
    is_folded = all(value.is_static for value in node.reads())
    if not is_folded and (_assign_formula(node) or has_rule):
        return True
    if host.serves(node):
        assign_numpy(node)
        return True
    return has_rule


def assign_numpy(node: Node) -> Node:
    node.engine, node.function = Engine.NUMPY, functools.partial(host.run, node)
    return node


def _assign_formula(node: Node) -> bool:
    if node.op in _LINEAR:
        parameters = node.reads()[1:]
        if not is_plain_linear(node) or any(
            x.constant is None or x.constant.size != 1 for x in parameters
        ):
            return False
        node.formula = linear_formula(node)
        node.inputs[1:] = [
            Value.of(x.name, x.constant.reshape(()).astype(FLOAT32)) for x in parameters
        ]
        return True
    is_real = all(value.dtype == FLOAT32 or value.is_kind("biu") for value in node.reads())
    if node.op not in FORMULAS or node.result.dtype != FLOAT32 or not is_real:
        return False

    def write(*symbols: Symbol) -> Symbol:
        given = iter(symbols)
        return FORMULAS[node.op](node, *(value and next(given) for value in node.inputs))

    node.formula, node.inputs = Formula.of(write, len(node.reads())), list(node.reads())
    return True
