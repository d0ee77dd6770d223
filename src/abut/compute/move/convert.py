"""What a move does to an element: nothing, a cast as NumPy's, or a requantization as ONNX's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from abut.ir.dtypes import DType
from abut.lang import (
    F16,
    F32,
    F64,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Expr,
    Type,
    maximum,
    minimum,
    select,
    type_of,
)


class Conversion(NamedTuple):
    source: DType
    target: DType
    dequantizes: bool = False  # the source is quantized
    quantizes: bool = False  # the target is

    @staticmethod
    def of_words(itemsize: int) -> Conversion:
        """A plain copy, in units of 1, 2, 4 or 8 bytes."""
        word = np.dtype(f"u{itemsize}")
        return Conversion(word, word)

    @property
    def is_quantized(self) -> bool:
        return self.dequantizes or self.quantizes

    @property
    def is_copy(self) -> bool:
        return self.source == self.target and not self.is_quantized

    @property
    def types(self) -> tuple[Type, Type]:
        """How the source's and the target's elements lie in memory."""
        return _stored_type(self.source), _stored_type(self.target)

    @property
    def itemsizes(self) -> tuple[int, int]:
        return self.source.itemsize, self.target.itemsize

    def lanes(self, vector_bytes: int) -> int:
        """How many elements to convert at once."""
        working = 1 if self.is_copy else 4
        return vector_bytes // max(*self.itemsizes, working)

    def apply(self, value: Expr, quants: Sequence[Expr]) -> Expr:
        """`quants` is the source's scale and zero point and then the target's, as floats."""
        if self.is_copy:
            return value
        value = _decode(value, self.source)
        if self.dequantizes:
            value = (value.cast(F32) - quants[1]) * quants[0]
        if self.quantizes:
            return quantize(value.cast(F32), quants[2], quants[3], self.target)
        return encode(value, self.target)


def quantize(real: Expr, scale: Expr, zero_point: Expr, dtype: DType) -> Expr:
    """Divides, rounds half to even, adds the zero point and saturates. NaN counts as zero."""
    limits = np.iinfo(dtype)
    stored = (select(real.equals(real), real, 0.0) / scale).apply("round") + zero_point
    return minimum(maximum(stored, limits.min), limits.max).cast(I32).cast(type_of(dtype))


def _stored_type(dtype: DType) -> Type:
    return U16 if dtype.name in ("bfloat16", "float16") else type_of(dtype)


def _decode(value: Expr, dtype: DType) -> Expr:
    """A stored element as a number that the processor can work on."""
    match dtype.name:
        case "bool":
            return value.differs(0).cast(U8)
        case "bfloat16":
            return (value.cast(U32) << 16).bitcast(F32)
        case "float16":
            return value.bitcast(F16).cast(F32)
    return value


def encode(value: Expr, dtype: DType) -> Expr:
    match dtype.name:
        case "bool":
            return value.differs(0).cast(U8)
        case "bfloat16":
            real = value.cast(F32)
            bits = real.bitcast(U32)
            rounded = bits + 0x7FFF + ((bits >> 16) & 1)
            quiet_nan = (bits & 0x8000_0000) | 0x7FC0_0000
            return (select(real.equals(real), rounded, quiet_nan) >> 16).cast(U16)
        case "float16":
            real = _round_to_odd(value) if value.type.scalar == F64 else value.cast(F32)
            return real.cast(F16).bitcast(U16)
    if value.type.kind == "float" and dtype.kind != "f":
        # Through a wider signed integer, so that a value out of range wraps as it does in NumPy.
        if dtype == np.uint64:
            return select(value < 0, value.cast(I64).cast(U64), value.cast(U64))
        value = value.cast(I32 if np.can_cast(dtype, np.int32) else I64)
    return value.cast(type_of(dtype))


def _round_to_odd(double: Expr) -> Expr:
    """A float32 that rounds to the same float16 as `double` does, which the nearest may not."""
    nearest = double.cast(F32)
    back = nearest.cast(F64)
    truncated = nearest.bitcast(U32) - (back.apply("abs") > double.apply("abs")).cast(U32)
    return (truncated | back.differs(double).cast(U32)).bitcast(F32)
