"""The instructions that processors have for narrow numbers."""

from __future__ import annotations

from abut.lang.types import I32, U8, Type
from abut.lang.values import Expr, Pointer


def dot(left: Expr, right: Expr, sums: Expr, operand: Type) -> Expr:
    """Adds to each of `sums` the dot product of the numbers that are packed in two words.

    Those of `left` are `operand`s. Those of `right` are as wide, and signed. Integers add up in
    int32 and do not saturate. bfloat16 adds up in float32.
    """
    left = left.splat(sums.type.lanes)
    return sums.recorder.record(Expr, "dot", sums.type, left, right, sums, detail=operand)


def translate(table: Pointer, indices: Expr) -> Expr:
    """For each byte, its entry in a table of 256 bytes."""
    unsigned = indices.bitcast(U8)
    operands = (table, unsigned.cast(I32))
    return table.recorder.record(Expr, "gather", unsigned.type, *operands, detail=unsigned)


def saturate(value: Expr, type: Type) -> Expr:
    """The nearest value of a narrower integer type, for each int32."""
    return value.recorder.record(Expr, "saturate", type.vector(value.type.lanes), value)
