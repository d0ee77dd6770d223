"""Index arithmetic that the GPU kernels share."""

from __future__ import annotations

from collections.abc import Sequence

from abut.lang import INDEX, U32, Expr


def divide(count: Expr, unit: Expr | int) -> tuple[Expr, Expr]:
    """The quotient and remainder of numbers that are not negative, which spares the sign tests."""
    divisor = unit.cast(U32) if isinstance(unit, Expr) else unit
    quotient = (count.cast(U32) // divisor).cast(INDEX)
    return quotient, count - quotient * unit


def digits(count: Expr, extents: Sequence[Expr | int]) -> list[Expr]:
    """A position along some axes, given the extents of all but the first. The last is fastest."""
    position = []
    for extent in reversed(extents):
        count, digit = divide(count, extent)
        position.append(digit)
    return [count, *reversed(position)]
