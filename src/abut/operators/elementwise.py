"""Elementwise operators as formulas, which fuse with each other and into other kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol, apply, clamp, select
from abut.ir.spec import FLOAT32
from abut.ir.view import View
from abut.operators.checks import expect_choice
from abut.operators.registry import formula, rule
from abut.operators.scope import Scope


def _primitive(function: str) -> Callable[..., Symbol]:
    """An operator that combines any number of inputs with `function`, from the left."""
    return lambda *inputs: functools.reduce(functools.partial(apply, function), inputs)


for _op in (
    *("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Expm1", "Floor"),
    *("Log", "Log1p", "Round", "Sigmoid", "Sin", "Sqrt", "Tanh"),
):
    formula(_op)(functools.partial(apply, _op.lower()))
for _function, _ops in {
    "add": ("Add", "Sum"),
    "subtract": ("Sub",),
    "multiply": ("Mul",),
    "divide": ("Div",),
    "maximum": ("Max",),
    "minimum": ("Min",),
    "and": ("And", "BitwiseAnd"),
    "or": ("Or", "BitwiseOr"),
    "xor": ("Xor", "BitwiseXor"),
    "equal": ("Equal",),
    "less": ("Less",),
    "less_equal": ("LessOrEqual",),
}.items():
    formula(*_ops)(_primitive(_function))


def _if_negative(x: Symbol, chosen: Symbol | float) -> Symbol:
    return select(x < 0, chosen, x)


def _signed_as(x: Symbol, size: Symbol) -> Symbol:
    return select(x < 0, -size, size)


def _softplus(x: Symbol) -> Symbol:
    return clamp(x, 0, None) + apply("log1p", apply("exp", -abs(x)))


def _elu(x: Symbol, *, alpha: float = 1.0) -> Symbol:
    return _if_negative(x, apply("expm1", x) * alpha)


def _half_exp(size: Symbol) -> Symbol:
    """Half of e to the power, without an overflow on the way."""
    root = apply("exp", size * 0.5)
    return root * 0.5 * root


def _sinh(x: Symbol) -> Symbol:
    grown = apply("expm1", abs(x))
    return _signed_as(
        x, select(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x)))
    )


def _asinh(x: Symbol) -> Symbol:
    near = apply("log1p", abs(x) + x * x / (apply("sqrt", x * x + 1) + 1))
    return _signed_as(x, select(abs(x) < 1e9, near, apply("log", abs(x)) + math.log(2)))


def _acosh(x: Symbol) -> Symbol:
    near = apply("log1p", x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))
    return select(x < 1e9, near, apply("log", x) + math.log(2))


_FORMULAS: dict[str, Callable[..., Symbol]] = {
    "Acos": lambda x: apply("atan", apply("sqrt", (1 - x) / (x + 1))) * 2,
    "Acosh": _acosh,
    "Affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "Asin": lambda x: apply("atan", x / apply("sqrt", (1 - x) * (x + 1))),
    "Asinh": _asinh,
    "Atanh": lambda x: _signed_as(x, apply("log1p", abs(x) * 2 / (1 - abs(x))) * 0.5),
    "BitwiseNot": Symbol.__invert__,
    "Cast": lambda x, *, dtype: x.cast(dtype),
    "Celu": lambda x, *, alpha=1.0: _if_negative(x, apply("expm1", x / alpha) * alpha),
    "Clip": lambda x, low=None, high=None: clamp(x, low, high),
    "Cosh": lambda x: _half_exp(abs(x)) + apply("exp", -abs(x)) * 0.5,
    "Elu": _elu,
    "Greater": Symbol.__gt__,
    "GreaterOrEqual": Symbol.__ge__,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: clamp(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "IsNaN": lambda x: ~x.equals(x),
    "LeakyRelu": lambda x, *, alpha=0.01: _if_negative(x, x * alpha),
    "Mean": lambda *inputs: _primitive("add")(*inputs) / len(inputs),
    "Mish": lambda x: x * apply("tanh", _softplus(x)),
    "Neg": Symbol.__neg__,
    "Not": Symbol.__invert__,
    "PRelu": lambda x, slope: _if_negative(x, x * slope),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: clamp(x, 0, None),
    "ScaledTanh": lambda x, *, alpha=1.0, beta=1.0: apply("tanh", x * beta) * alpha,
    "Selu": lambda x, *, alpha=1.67326319, gamma=1.05070102: _elu(x, alpha=alpha) * gamma,
    "Sign": lambda x: select(x > 0, 1, _if_negative(x, -1)),
    "Sinh": _sinh,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "Swish": lambda x, *, alpha=1.0: x * apply("sigmoid", x * alpha),
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: select(x > alpha, x, 0),
    "Where": select,
}
for _op, _formula in _FORMULAS.items():
    formula(_op)(_formula)


@formula("Gelu")
def gelu(x: Symbol, *, approximate: str = "none") -> Symbol:
    expect_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


@formula("Pow")
def power(base: Symbol, exponent: Symbol, *, known_exponent: float | None = None) -> Symbol:
    match known_exponent:
        case 2:
            return base * base
        case 3:
            return base * base * base
        case 0.5:
            # Unlike its root, this power of minus infinity is infinity.
            return select(base.equals(-math.inf), math.inf, apply("sqrt", base))
    return apply("power", base, exponent)


@formula("Mod")
def modulo(left: Symbol, right: Symbol, *, fmod: int = 0) -> Symbol:
    rest = apply("remainder", left, right)
    if fmod:
        return rest
    return select(((rest < 0) & (right > 0)) | ((rest > 0) & (right < 0)), rest + right, rest)


@formula("BitShift")
def shift(x: Symbol, count: Symbol, *, direction: str) -> Symbol:
    expect_choice("direction", direction, ("LEFT", "RIGHT"))
    return apply(f"shift_{direction.lower()}", x, count)


@formula("IsInf")
def is_infinite(x: Symbol, *, detect_negative: int = 1, detect_positive: int = 1) -> Symbol:
    # No number equals NaN.
    ends = (-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan)
    return x.equals(ends[0]) | x.equals(ends[1])


@formula("Shrink")
def shrink(x: Symbol, *, bias: float = 0.0, lambd: float = 0.5, dtype: DType) -> Symbol:
    real = x.cast(np.promote_types(dtype, FLOAT32))
    return select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)).cast(dtype)


@rule("Convert", moves=True)
def convert(scope: Scope, x: View, *, dtype: DType) -> View:
    """A cast to or from a 16-bit float, which moves can hold but formulas cannot."""
    return scope.copy(x, x.order(), dtype)


@rule("BitCast", moves=True)
def bit_cast(scope: Scope, x: View, *, dtype: DType) -> View:
    if dtype.itemsize != x.dtype.itemsize:
        raise ShapeError(f"the input is {x.dtype}; expected a type as wide as {dtype}")
    return x._replace(dtype=dtype)
