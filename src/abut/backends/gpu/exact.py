"""Float operations that GPUs round or flush in their own ways, done exactly instead."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from abut.lang import (
    BF16,
    F16,
    F32,
    F64,
    I32,
    U16,
    U32,
    Expr,
    Instruction,
    Type,
    dtype_of,
    maximum,
    minimum,
    rounded,
    select,
)

_SIGN, _INFINITY, _FRACTION = 0x8000_0000, 0x7F80_0000, 0x7F_FFFF
_LEAST_NORMAL, _LEAST_SUBNORMAL = 2.0**-126, 2.0**-149


def replacement(
    instruction: Instruction,
    is_exact: bool,
    divides_exactly: bool,
    native: Collection[tuple[Type, Type]],
) -> Callable[..., Expr] | None:
    """A function of the operands that stands in for the instruction, if it needs one.

    A cast of a 16-bit float does, unless it is a quick one that is `native`, and so does
    saturating. The rest do in an exact kernel.
    """
    op, target = instruction.op, instruction.type.scalar
    source = instruction.operands[0].type.scalar
    if op == "saturate":
        limits = np.iinfo(dtype_of(target))
        return lambda whole: minimum(maximum(whole, limits.min), limits.max).cast(target)
    if op == "quick_cast" and (source, target) not in native:
        op = "cast"
    if op == "cast" and source == BF16:
        return lambda half: (half.bitcast(U16).cast(U32) << 16).bitcast(F32)
    if op == "cast" and target == BF16:
        return lambda real: _narrow_to_bfloat(real).cast(U16).bitcast(BF16)
    if op == "cast" and source == F16:
        return lambda half: _widen_half(half.bitcast(U16).cast(U32)).cast(target)
    if op == "cast" and target == F16:
        return lambda real: _narrow_to_half(real.cast(F32)).cast(U16).bitcast(F16)
    if op == "rounded" and instruction.operands[0].op == "divide" and source == F32:
        return _divided_again if divides_exactly else _corrected
    if is_exact and op == "not_equal" and source == F32 and instruction.operands[1].detail == 0:
        return lambda real, _: (real.bitcast(U32) & ~_SIGN).differs(0)
    others: dict[tuple[str, Type, Type], Callable[..., Expr]] = {
        ("divide", F32, F32): _divide,
        ("cast", F32, F64): _widen_single,
        ("cast", F64, F32): _narrow_to_single,
    }
    return others.get((op, source, target)) if is_exact else None


def _divided_again(quotient: Expr) -> Expr:
    return quotient.recorder.record(Expr, "exact_divide", quotient.type, *quotient.operands)


def _widen_single(real: Expr) -> Expr:
    bits = real.bitcast(U32)
    size = (bits & _FRACTION).cast(F64) * _LEAST_SUBNORMAL
    is_subnormal = (bits & ~_SIGN) - 1 < _FRACTION
    return select(is_subnormal, select(bits < _SIGN, size, -size), real.cast(F64))


def _narrow_to_single(double: Expr) -> Expr:
    size, nearest = double.apply("abs"), double.cast(F32).bitcast(U32)
    is_subnormal = (size > 0.0) & (size < _LEAST_NORMAL)
    count = (select(is_subnormal, size, 0.0) * (1 / _LEAST_SUBNORMAL)).apply("round").cast(U32)
    subnormal = select(double < 0.0, count | _SIGN, count)
    return select(is_subnormal, subnormal, nearest).bitcast(F32)


def _widen_half(half: Expr) -> Expr:
    """The float32 for the bits of a float16, which are given as a 32-bit word."""
    size = half & 0x7FFF
    special = (size << 13) | select(size > 0x7C00, _word(size, 0x7FC0_0000), _INFINITY)
    subnormal = (size.cast(F32) * 2.0**-24).bitcast(U32)
    finite = select(size < 0x400, subnormal, (size << 13) + (112 << 23))
    return (select(size < 0x7C00, finite, special) | ((half & 0x8000) << 16)).bitcast(F32)


def _narrow_to_half(real: Expr) -> Expr:
    """The bits of the nearest float16, ties to even, as a 32-bit word."""
    bits = real.bitcast(U32)
    size = bits & ~_SIGN
    normal = _shift_rounding(size - (112 << 23), _word(size, 13))
    subnormal = _shift_rounding((size & _FRACTION) | (1 << 23), minimum(126 - (size >> 23), 25))
    finite = select(size < (113 << 23), subnormal, minimum(normal, 0x7C00))
    return select(size > _INFINITY, (size >> 13) & 0x3FF | 0x7E00, finite) | (bits >> 16) & 0x8000


def _narrow_to_bfloat(real: Expr) -> Expr:
    """Likewise."""
    bits = real.bitcast(U32)
    return select(bits & ~_SIGN > _INFINITY, 0x7FC0, _shift_rounding(bits, _word(bits, 16)))


def _divide(dividend: Expr, divisor: Expr) -> Expr:
    """The nearest float32 to the quotient, for a positive and normal divisor.

    A quotient beyond the normal range comes out at the end of that range.
    """
    bits = dividend.bitcast(U32)
    size = bits & ~_SIGN
    is_subnormal = size <= _FRACTION
    top, top_exponent = _parts(select(is_subnormal, size.cast(F32).bitcast(U32), size))
    bottom, bottom_exponent = _parts(divisor.bitcast(U32))
    is_smaller = top < bottom
    rest = select(is_smaller, top << 1, top) - bottom
    fraction = _word(rest, 0)
    for digits in (8, 8, 7):  # long division, by as many bits as a word has to spare
        digit = (rest << digits) // bottom
        fraction, rest = (fraction << digits) | digit, (rest << digits) - digit * bottom
    exponent = top_exponent - bottom_exponent + 127 - is_smaller.cast(I32)
    exponent = select(is_subnormal, exponent - 149, select(size < _INFINITY, exponent, 253))
    quotient = (minimum(maximum(exponent, 1), 253).cast(U32) << 23) + fraction
    # No quotient of two floats lies half-way between two others, so there is no tie to break.
    quotient += (rest << 1 > bottom).cast(U32)
    return (select(size.equals(0), size, quotient) | bits & _SIGN).bitcast(F32)


def _corrected(quotient: Any) -> Expr:
    """Takes out the error of a hardware division, so that 6 / 3 is not 1.9999999.

    The mantissas' residual is small, so a word holds it exactly although their product overflows.
    """
    sizes = [one.bitcast(U32) & ~_SIGN for one in (*quotient.operands, quotient)]
    (top, high), (bottom, low), (guess, own) = map(_parts, sizes)
    scaled = (high - low - own + 150).cast(U32) & 31
    residual = ((top << scaled) - guess * bottom).bitcast(I32).cast(F32)
    error = residual / (guess.cast(F32) * bottom.cast(F32))
    is_normal = functools.reduce(operator.and_, (size - (1 << 23) < 254 << 23 for size in sizes))
    return select(is_normal, quotient + rounded(quotient * error), quotient)


def _parts(bits: Expr) -> tuple[Expr, Expr]:
    """The 24-bit mantissa and the biased exponent of a positive float32."""
    return bits & _FRACTION | 1 << 23, (bits >> 23).cast(I32)


def _shift_rounding(value: Expr, places: Expr) -> Expr:
    almost_half = (_word(value, 1) << (places - 1)) - 1
    return (value + almost_half + ((value >> places) & 1)) >> places


def _word(like: Expr, number: int) -> Expr:
    return like.recorder.constant(number, like.type)
