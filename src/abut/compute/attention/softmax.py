"""The arithmetic of an online softmax, which the kernels share.

Each query keeps the largest score so far, and sums of weights that are relative to it. When a
larger score comes, the sums are scaled down.
"""

from __future__ import annotations

import math

from abut.compute.map.approximations import decay
from abut.ir.operations import EmptyRows
from abut.lang import Expr, select


def level(top: Expr) -> Expr:
    """What to take off each score: the largest so far, or 0 while that is minus infinity."""
    return select(top > -math.inf, top, 0.0)


def weight(score: Expr, level: Expr) -> Expr:
    return decay(score - level)


def normalised(value: Expr, total: Expr, empty_rows: EmptyRows) -> Expr:
    """A query that sees no key has a `total` of 0."""
    result = value * (1.0 / total)
    if empty_rows is EmptyRows.ZEROS_FOR_NAN:
        return select(total.equals(total) & (total > 0.0), result, 0.0)
    return select(total.equals(0.0), 0.0 if empty_rows is EmptyRows.ZEROS else math.nan, result)
