"""The elementwise functions that formulas name, on vectors of float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from abut.ir.formula import Formula, Term
from abut.lang import F32, I32, Operand, Value, fma, maximum, minimum, select

_SQUARINGS = 6
# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# A polynomial for exp on |x| <= ln(2) / 2, exact at 0, with a relative error of 1.2e-7.
_EXP_FIT = (1.0, 1.0, 0.49999143, 0.16666886, 0.041898578, 0.008333838)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The coefficients start at the constant term."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bitcast(F32)


def exp(x: Value) -> Value:
    x = minimum(maximum(x, -105.0), 90.0)
    whole = (x * math.log2(math.e)).apply("round")
    mantissa = _polynomial(fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x)), _EXP_FIT)
    n = select(whole.equals(whole), whole, 0.0).cast(I32)  # the mantissa carries any NaN
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    return mantissa * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def sigmoid(x: Value) -> Value:
    """In as few operations as may be, since some networks take one of every value."""
    # An exponent of 128 makes infinity, and so a result of exactly 0.
    exponent = minimum(maximum(x * -math.log2(math.e), -126.0), 128.0)
    n = exponent.apply("round")
    mantissa = _polynomial(exponent - n, [c * math.log(2) ** i for i, c in enumerate(_EXP_FIT)])
    # Adding 2**23 leaves an integer in the low bits, even of a NaN, which a cast would not.
    return 1.0 / fma(mantissa, ((n + (2.0**23 + 127)).bitcast(I32) << 23).bitcast(F32), 1.0)


def tanh(x: Value) -> Value:
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return select(x.apply("abs") < 0.3, series, fma(sigmoid(x + x), 2.0, -1.0))


def erf(x: Value) -> Value:
    # A rational fit up to 3.92, with a relative error of 3e-8. From there on the result is 1.
    square = minimum(x * x, 3.92**2)
    above = (1.12837914, 0.189720202, 0.0514987217, 3.58118103e-3, 2.30382223e-4)
    below = (1, 0.501467579, 0.112800183, 0.0144267216, 1.05382541e-3, 2.31595306e-5, -1.1220965e-7)
    return minimum(maximum(_polynomial(square, above) / _polynomial(square, below) * x, -1.0), 1.0)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**24, x).bitcast(I32)
    # Measured from the bits of sqrt(1/2), so that the mantissa lies close to 1 on both sides.
    n = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (n << 23)).bitcast(F32)
    exponent = select(subnormal, n - 24, n).cast(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, series))
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def power(base: Value, exponent: Value) -> Value:
    """With the special cases of C's `pow`."""
    magnitude, count = base.apply("abs"), exponent.apply("abs")
    size = exp(exponent * log(magnitude))
    is_whole, is_even = (half.apply("floor").equals(half) for half in (exponent, exponent * 0.5))
    size = select(base.equals(1.0) | (magnitude.equals(1.0) & is_whole), 1.0, size)
    # An odd power has the sign of its base, even of a zero.
    odd = select(base.bitcast(I32) < 0, -size, size)
    fractional = select((base < 0.0) & (base > -math.inf), math.nan, size)
    result = select(is_even, size, select(is_whole, odd, fractional))
    # Small whole exponents go by squaring, so that 2 ** 15 is not 32767.998.
    is_small = is_whole & (count < 2.0**_SQUARINGS)
    bits, square = select(is_small, count, 0.0).cast(I32), base
    product = select((bits & 1).equals(1), base, 1.0)
    for bit in range(1, _SQUARINGS):
        square *= square
        product = select((bits & (1 << bit)).equals(0), product, product * square)
    return select(is_small, select(exponent < 0.0, 1.0 / product, product), result)


def _keeping_nan(choose: Callable[[Operand, Operand], Value]) -> Callable[[Value, Value], Value]:
    return lambda first, second: select(second.equals(second), choose(first, second), second)


def _built_in(name: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(name)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "same": lambda x: x,
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "at_least": maximum,
    "at_most": minimum,
    "maximum": _keeping_nan(maximum),
    "minimum": _keeping_nan(minimum),
    "if_less": lambda left, right, chosen, otherwise: select(left < right, chosen, otherwise),
    "if_equal": lambda left, right, chosen, other: select(left.equals(right), chosen, other),
    **{name: _built_in(name) for name in ("negate", "abs", "sqrt", "floor", "ceil", "round")},
    **{function.__name__: function for function in (exp, sigmoid, tanh, erf, log, power)},
}


def evaluate(formula: Formula, inputs: Sequence[Value]) -> Value:
    def compute(term: Term, slots: list[Value]) -> Value:
        if term.function == "literal":
            return inputs[0].recorder.constant(term.literal, inputs[0].type)
        operands = [slots[slot] for slot in term.slots]
        if term.function == "add" and term.slots[0] >= formula.arity:
            product = formula.terms[term.slots[0] - formula.arity]
            if product.function == "multiply":
                return fma(slots[product.slots[0]], slots[product.slots[1]], operands[1])
        return FUNCTIONS[term.function](*operands)

    return formula.evaluate(inputs, compute)
