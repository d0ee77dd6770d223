"""The elementwise functions that formulas name, on vectors of any type."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from abut.compute.map.approximations import APPROXIMATIONS
from abut.compute.move.convert import encode
from abut.ir.dtypes import DType
from abut.ir.formula import Formula, Term
from abut.ir.spec import FLOAT64
from abut.lang import (
    BF16,
    BOOL,
    F32,
    I32,
    Expr,
    Operand,
    fma,
    library,
    maximum,
    minimum,
    rounded,
    saturate,
    select,
    translate,
    type_of,
)

_EXPONENT_BITS = 6  # a larger power of anything but 0, 1 or -1 overflows every integer type
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B40_0000  # near this float32, the last bit counts ones


def _is_signed(x: Expr) -> bool:
    return x.type.kind == "int"


def _number(like: Expr, number: float) -> Expr:
    return like.recorder.constant(number, like.type)


def _safe_divisor(divisor: Expr) -> Expr:
    """A processor traps on a divisor of 0, and on -1 under the least integer."""
    is_unsafe = divisor.equals(0) | divisor.equals(-1) if _is_signed(divisor) else divisor.equals(0)
    return select(is_unsafe, 1, divisor)


def _divide(left: Expr, right: Expr) -> Expr:
    if left.type.kind == "float":
        return rounded(left / right)
    quotient = left // _safe_divisor(right)
    quotient = select(right.equals(-1), -left, quotient) if _is_signed(left) else quotient
    return select(right.equals(0), 0, quotient)


def _remainder(left: Expr, right: Expr) -> Expr:
    """The remainder that has the sign of `left`."""
    if left.type.kind == "float":
        return library("fmod", left, right)
    divisor = _safe_divisor(right)
    return left - left // divisor * divisor  # Vulkan leaves % undefined for negative numbers


def _absolute(x: Expr) -> Expr:
    if x.type.kind == "float":
        return x.apply("abs")
    return select(x < 0, -x, x) if _is_signed(x) else x


def _extreme(
    choose: Callable[[Operand, Operand], Expr], logical: Callable[[Expr, Expr], Expr]
) -> Callable[[Expr, Expr], Expr]:
    """A minimum or maximum that gives NaN if either side is NaN."""

    def extreme(first: Expr, second: Expr) -> Expr:
        if first.type.kind == "bool":
            return logical(first, second)
        if first.type.kind != "float":
            return choose(first, second)
        return select(second.equals(second), choose(first, second), second)

    return extreme


def _shift(shift: Callable[[Expr, Expr], Expr], keeps_sign: bool) -> Callable[..., Expr]:
    """A count that is negative, or not below the width, shifts every bit out."""

    def shifted(x: Expr, count: Expr) -> Expr:
        last = x.type.bits - 1
        fits = (count & last).equals(count)
        result = shift(x, select(fits, count, last))
        return result if keeps_sign and _is_signed(x) else select(fits, result, 0)

    return shifted


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    count = minimum(_absolute(exponent) & -2, 2**_EXPONENT_BITS - 2) | (exponent & 1)
    product, square = _number(base, 1), base
    for bit in range(_EXPONENT_BITS):
        product = select((count & (1 << bit)).equals(0), product, product * square)
        square *= square
    if not _is_signed(base):
        return product
    return select((exponent < 0) & _absolute(base).differs(1), 0, product)


def _real(name: str) -> Callable[..., Expr]:
    """float32 has fast approximations. float64 has the device's own library."""

    def function(x: Expr, *others: Expr) -> Expr:
        if x.type.scalar == F32:
            return APPROXIMATIONS[name](x, *others)
        if name == "sigmoid":
            return 1.0 / (library("exp", -x) + 1.0)
        if name == "power" and x.type.kind != "float":
            return _integer_power(x, *others)
        return library({"power": "pow", "decay": "exp"}.get(name, name), x, *others)

    return function


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: x.apply(name) if x.type.kind == "float" else x


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "same": lambda x: x,
    # Each rounds, as its node does in ONNX. With a fused multiply-add, x * x - x * x is not 0.
    "add": lambda x, y: rounded(x + y),
    "subtract": lambda x, y: rounded(x - y),
    "multiply": lambda x, y: rounded(x * y),
    "divide": _divide,
    "multiply_add": fma,
    # To an int32, from -2**22 on. Above 2**22 it only keeps rising, which serves to saturate.
    "nearest": lambda x: rounded(x + _WHOLE).bitcast(I32) - _WHOLE_BITS,
    "translate": lambda table, x: translate(table, x).bitcast(x.type),
    "remainder": _remainder,
    "negate": Expr.__neg__,
    "abs": _absolute,
    "at_least": maximum,
    "at_most": minimum,
    "maximum": _extreme(maximum, operator.or_),
    "minimum": _extreme(minimum, operator.and_),
    "less": Expr.__lt__,
    "less_equal": Expr.__le__,
    "equal": Expr.equals,
    "select": select,
    "and": operator.and_,
    "or": operator.or_,
    "xor": Expr.__xor__,
    "not": Expr.__invert__,
    "shift_left": _shift(Expr.__lshift__, keeps_sign=False),
    "shift_right": _shift(Expr.__rshift__, keeps_sign=True),
    "sqrt": lambda x: x.apply("sqrt"),
    **{name: _rounding(name) for name in ("floor", "ceil", "round")},
    **{name: _real(name) for name in APPROXIMATIONS},
}


def _cast(x: Expr, dtype: DType) -> Expr:
    x = x.cast(F32) if x.type.scalar == BF16 else x
    if dtype.kind == "b":
        return x if x.type.scalar == BOOL else x.differs(0)
    return encode(select(x, 1, 0) if x.type.scalar == BOOL else x, dtype).bitcast(type_of(dtype))


def evaluate(formula: Formula, inputs: Sequence[Expr]) -> Expr:
    def compute(term: Term, slots: list[Expr]) -> Expr:
        operands = [slots[slot] for slot in term.slots]
        if term.function == "literal":
            return _number(operands[0], term.literal)
        if term.function == "cast":
            return _cast(operands[0], np.dtype(term.dtype))
        if term.function == "quick_cast":
            return operands[0].quick_cast(type_of(np.dtype(term.dtype)))
        if term.function == "saturate":
            return saturate(operands[0], type_of(np.dtype(term.dtype)))
        return FUNCTIONS[term.function](*operands)

    return formula.evaluate(inputs, compute)[-1]


@functools.lru_cache(1024)
def demands(formula: Formula, *inputs: DType) -> tuple[set[DType], bool]:
    """The types that a device needs for a formula, and whether it needs a math library."""
    dtypes = formula.dtypes(*inputs)
    terms = list(zip(formula.terms, dtypes[formula.arity :], strict=True))
    needs_library = any(
        (term.function in APPROXIMATIONS and dtype == FLOAT64)
        or (term.function == "remainder" and dtype.kind == "f")
        for term, dtype in terms
    )
    # A float goes to uint32 through int64.
    wide = [np.dtype(np.int64) for term, _ in terms if term.dtype == "uint32"]
    return {*dtypes, *wide}, needs_library
