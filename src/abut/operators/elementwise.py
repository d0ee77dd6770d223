"""Elementwise operators as formulas, which fuse with each other and into other kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from abut.ir.formula import Symbol, apply
from abut.ir.network import Node
from abut.ir.view import View
from abut.operators.registry import FORMULAS, rule
from abut.operators.scope import Scope

_Function = Callable[..., Symbol]
_LARGEST_FLOAT = (2 - 2**-23) * 2**127


def _folding(function: str) -> _Function:
    return lambda node, *inputs: functools.reduce(functools.partial(apply, function), inputs)


def _unary(function: str) -> _Function:
    return lambda node, x: apply(function, x)


def _with_attributes(function: _Function, **defaults: float) -> _Function:
    """`function` takes the input and then the attributes, in the order of their defaults."""
    return lambda node, x: function(x, *(node.attributes.get(*item) for item in defaults.items()))


def clamp(x: Symbol, low: Symbol | float | None, high: Symbol | float | None) -> Symbol:
    x = x if low is None else apply("at_least", x, low)
    return x if high is None else apply("at_most", x, high)


def _if_negative(x: Symbol, chosen: Symbol | float) -> Symbol:
    return apply("if_less", x, 0, chosen, x)


def _elu(x: Symbol, alpha: float) -> Symbol:
    return _if_negative(x, (apply("exp", x) - 1) * alpha)


def _celu(x: Symbol, alpha: float) -> Symbol:
    return _if_negative(x, (apply("exp", x / alpha) - 1) * alpha)


def log_one_plus(x: Symbol) -> Symbol:
    """For x >= 0. Where 1 + x would round, the series keeps the digits."""
    series = x * (x * (x * (1 / 3) + -0.5) + 1)
    return apply("if_less", x, 0.02, series, apply("log", x + 1))


def _softplus(x: Symbol) -> Symbol:
    return clamp(x, 0, None) + log_one_plus(apply("exp", apply("negate", apply("abs", x))))


def _gelu(node: Node, x: Symbol) -> Symbol:
    if node.attributes.get("approximate") == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def _power(node: Node, base: Symbol, exponent: Symbol) -> Symbol:
    known = node.constant(1)
    match known.item() if known is not None and known.size == 1 else None:
        case 2:
            return base * base
        case 3:
            return base * base * base
        case 0.5:
            # Unlike its root, this power of minus infinity is infinity.
            return apply("if_less", base, -_LARGEST_FLOAT, math.inf, apply("sqrt", base))
    return apply("power", base, exponent)


_PLAIN = ("Abs", "Ceil", "Erf", "Exp", "Floor", "Log", "Round", "Sigmoid", "Sqrt", "Tanh")
FORMULAS.update({op: _unary(op.lower()) for op in _PLAIN})
FORMULAS.update(
    Add=_folding("add"),
    Sub=_folding("subtract"),
    Mul=_folding("multiply"),
    Div=_folding("divide"),
    Sum=_folding("add"),
    Max=_folding("maximum"),
    Min=_folding("minimum"),
    Mean=lambda node, *inputs: _folding("add")(node, *inputs) / len(inputs),
    Pow=_power,
    Neg=_unary("negate"),
    Reciprocal=lambda node, x: apply("divide", 1, x),
    Sign=lambda node, x: apply("if_less", 0, x, 1, _if_negative(x, -1)),
    Where=lambda node, condition, x, y: apply("if_less", 0, condition, x, y),
    Cast=lambda node, x: x,
    Clip=lambda node, x, low=None, high=None: clamp(x, low, high),
    Relu=lambda node, x: clamp(x, 0, None),
    PRelu=lambda node, x, slope: _if_negative(x, x * slope),
    LeakyRelu=_with_attributes(lambda x, alpha: _if_negative(x, x * alpha), alpha=0.01),
    ThresholdedRelu=_with_attributes(lambda x, alpha: apply("if_less", alpha, x, x, 0), alpha=1),
    Elu=_with_attributes(_elu, alpha=1),
    Celu=_with_attributes(_celu, alpha=1),
    Selu=_with_attributes(
        lambda x, alpha, gamma: _elu(x, alpha) * gamma, alpha=1.67326319, gamma=1.05070102
    ),
    HardSigmoid=_with_attributes(
        lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), alpha=0.2, beta=0.5
    ),
    HardSwish=lambda node, x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    Swish=_with_attributes(lambda x, alpha: x * apply("sigmoid", x * alpha), alpha=1),
    Softplus=lambda node, x: _softplus(x),
    Softsign=lambda node, x: x / (apply("abs", x) + 1),
    Mish=lambda node, x: x * apply("tanh", _softplus(x)),
    Gelu=_gelu,
)


@rule(
    "Cast",
    any_type=True,
    accepts=lambda node: not (node.data.is_kind("c") or node.result.is_kind("c")),
    limits="between real types",
)
def cast(scope: Scope, node: Node, x: View) -> View:
    return x if x.dtype == node.result.dtype else scope.copy(x, x.order(), node.result.dtype)
