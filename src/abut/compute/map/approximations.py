"""Transcendental functions of float32 vectors, for every device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import cast

from abut.lang import (
    F32,
    I32,
    U32,
    Builder,
    Expr,
    fma,
    maximum,
    minimum,
    native_exp2,
    rounded,
    select,
)

_SQUARINGS = 6
# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# A polynomial for exp on |x| <= ln(2) / 2, exact at 0, with a relative error of 1.2e-7.
_EXP_FIT = (1.0, 1.0, 0.49999143, 0.16666886, 0.041898578, 0.008333838)
# pi / 2 in parts (Cody-Waite reduction). All but the last are so short that their products with the
# count of right angles are exact, unless the angle is large.
_EXACT_PARTS = (201 / 2**7, 2029 / 2**22, 1297 / 2**34)
_RIGHT_ANGLE = (*_EXACT_PARTS, math.pi / 2 - sum(_EXACT_PARTS))
_LARGE_ANGLE_BITS = (127 + 13) << 23  # of 8,192
# 1 / (2 pi) in base 2**32, from its whole part on.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients start at the constant term."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bitcast(F32)


def exp(x: Expr) -> Expr:
    x = minimum(maximum(x, -105.0), 90.0)
    whole = (x * math.log2(math.e)).apply("round")
    mantissa = _polynomial(fma(whole, -_LN2_LOW, rounded(fma(whole, -_LN2_HIGH, x))), _EXP_FIT)
    n = select(whole.equals(whole), whole, 0.0).cast(I32)  # the mantissa carries any NaN
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    return mantissa * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def _exp2(exponent: Expr, clamped: Expr) -> Expr:
    """`clamped` is the exponent, from -127, which gives zero, to 128, which gives infinity."""
    n = clamped.apply("round")
    mantissa = _polynomial(clamped - n, [c * math.log(2) ** i for i, c in enumerate(_EXP_FIT)])
    # Adding 2**23 leaves an integer in the low bits, even of a NaN, which a cast would not.
    scale = ((n + (2.0**23 + 127)).bitcast(I32) << 23).bitcast(F32)
    return native_exp2(exponent, mantissa * scale)


def sigmoid(x: Expr) -> Expr:
    """Uses as few operations as possible, since some networks apply it to every value."""
    exponent = x * -math.log2(math.e)
    return 1.0 / (_exp2(exponent, minimum(maximum(exponent, -126.0), 128.0)) + 1.0)


def decay(x: Expr) -> Expr:
    """`exp` of what is not positive, in fewer operations, and zero where it would be subnormal."""
    exponent = x * math.log2(math.e)
    return _exp2(exponent, maximum(exponent, -127.0))


def tanh(x: Expr) -> Expr:
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return select(x.apply("abs") < 0.3, series, fma(sigmoid(x + x), 2.0, -1.0))


def erf(x: Expr) -> Expr:
    # A rational fit up to 3.92, with a relative error of 3e-8. From there on the result is 1.
    square = minimum(x * x, 3.92**2)
    above = (1.12837914, 0.189720202, 0.0514987217, 3.58118103e-3, 2.30382223e-4)
    below = (1, 0.501467579, 0.112800183, 0.0144267216, 1.05382541e-3, 2.31595306e-5, -1.1220965e-7)
    return minimum(maximum(_polynomial(square, above) / _polynomial(square, below) * x, -1.0), 1.0)


def _log_of_ratio(x: Expr) -> Expr:
    """log((1 + x) / (1 - x)), for a small x."""
    return x * _polynomial(x * x, [2 / odd for odd in (1, 3, 5, 7, 9)])


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**24, x).bitcast(I32)
    # Measured from the bits of sqrt(1/2), so that the mantissa lies close to 1 on both sides.
    n = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (n << 23)).bitcast(F32)
    exponent = select(subnormal, n - 24, n).cast(F32)
    series = _log_of_ratio((mantissa - 1.0) / (mantissa + 1.0))
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, series))
    special = select(x.equals(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def power(base: Expr, exponent: Expr) -> Expr:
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


def expm1(x: Expr) -> Expr:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return select(x.apply("abs") < 0.5, series, exp(x) - 1.0)


def log1p(x: Expr) -> Expr:
    """Where 1 + x would round, the series keeps the digits."""
    return select(x.apply("abs") < 0.25, _log_of_ratio(x / (x + 2.0)), log(x + 1.0))


def atan(x: Expr) -> Expr:
    size = x.apply("abs")
    # By the angle that is taken off: a right one, half of one, or none.
    is_large, is_middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    above = select(is_large, -1.0, select(is_middling, size - 1.0, size))
    rest = above / select(is_large, size, select(is_middling, size + 1.0, 1.0))
    series = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = select(is_middling, series + math.pi / 4, series)
    angle = select(is_large, series + math.pi / 2, angle)
    return select(x.bitcast(I32) < 0, -angle, angle)


def sin(x: Expr) -> Expr:
    return _sine(*_quarter_turns(x))


def cos(x: Expr) -> Expr:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters + 1, rest)


def _sine(quarters: Expr, rest: Expr) -> Expr:
    square = rest * rest
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    even, odd = _polynomial(square, series[0::2]), rest * _polynomial(square, series[1::2])
    size = select((quarters & 1).equals(0), odd, even)
    return select((quarters & 2).equals(0), size, -size)


def _quarter_turns(x: Expr) -> tuple[Expr, Expr]:
    """An angle as a whole number of right angles, and a rest of at most half of one."""
    k, size = cast(Builder, x.recorder), x.bitcast(U32) & 0x7FFF_FFFF
    is_small = size < _LARGE_ANGLE_BITS
    whole = (select(is_small, x, 0.0) * (2 / math.pi)).apply("round")
    near = x
    for part in _RIGHT_ANGLE:
        near = rounded(fma(whole, -part, near))
    quarters, rest = k.variable(whole.cast(I32)), k.variable(near)
    with k.when(size.fold(maximum) >= _LARGE_ANGLE_BITS):
        turn = _fraction_of_a_turn(maximum(size, _LARGE_ANGLE_BITS))
        turn = select(x < 0.0, 0 - turn, turn)
        count = (turn + (1 << 29)) >> 30
        far = (turn - (count << 30)).bitcast(I32).cast(F32) * (math.tau / 2**32)
        quarters.value = select(is_small, quarters.value, count.bitcast(I32))
        rest.value = select(is_small, near, select(size < 0x7F80_0000, far, math.nan))
    return quarters.value, rest.value


def _fraction_of_a_turn(bits: Expr) -> Expr:
    """A large angle modulo one turn, in 32-bit fixed point, from the bits of its float.

    Its exponent picks the digits of 1 / (2 pi) that matter (Payne-Hanek reduction).
    """
    mantissa, place = (bits & 0x7F_FFFF) | 0x80_0000, (bits >> 23) - (150 - 32)
    words = [bits.recorder.constant(word, bits.type) for word in _TURNS_PER_RADIAN]
    chosen = words[:3]
    for first in range(1, len(words) - 2):
        is_here = (place >> 5).equals(first)
        chosen = [select(is_here, *pair) for pair in zip(words[first:], chosen, strict=False)]
    shift = place & 31
    high, low = ((a << shift) | (b >> 1 >> (31 - shift)) for a, b in itertools.pairwise(chosen))
    carried = ((mantissa >> 12) * (low >> 12) >> 8) + ((mantissa & 0xFFF) * (low >> 12) >> 20)
    return mantissa * high + carried


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (exp, expm1, decay, sigmoid, tanh, erf, log, log1p, power, sin, cos, atan)
}
