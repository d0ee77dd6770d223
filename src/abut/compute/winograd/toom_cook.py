"""The transforms of Winograd convolution, derived from their points.

A window of `size` taps gives `outputs` results from `outputs + size - 1` products. The products
belong to the points 0, +p and -p for each p in `_POINTS`, and infinity, in that order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from abut.ir.spec import Array
from abut.lang import Expr, fma

# By the number of products. Points that come with their reciprocals round least.
_POINTS = {
    4: (1.0,),
    6: (math.sqrt(2), math.sqrt(0.5)),
    8: (1, 2, 0.5),
    10: (1.25, 0.8, 2.375, 0.42),
}
PRODUCT_COUNTS = tuple(_POINTS)


class Transform(NamedTuple):
    outputs: int
    size: int

    @property
    def products(self) -> int:
        return self.outputs + self.size - 1

    def weight_matrix(self) -> Array:
        """(products, size): what is done to the weights, once."""
        if self.size == 1:
            return np.ones((1, 1))
        points = np.array([0, *(sign * p for p in _POINTS[self.products] for sign in (1, -1))])
        slopes = polynomial.polyval(points, polynomial.polyder(polynomial.polyfromroots(points)))
        finite = polynomial.polyvander(points, self.size - 1) / slopes[:, None]
        return np.vstack([finite, np.eye(self.size)[-1]])

    def of_weights(self, taps: Sequence[Expr]) -> list[Expr]:
        """`weight_matrix`, applied inside a kernel."""
        if self.size == 1:
            return list(taps)
        matrix = self.weight_matrix()
        results = [_combine(matrix[0, :1], taps[:1])]
        for row in matrix[1:-1:2]:
            even = _combine(row[0::2], taps[0::2])
            odd = _combine(row[1::2] / row[1], taps[1::2])
            results += [_combine((sign * row[1], 1), (odd, even)) for sign in (1, -1)]
        return [*results, taps[-1]]

    def of_inputs(self, cells: Sequence[Expr]) -> list[Expr]:
        """From `products` input cells to the values that multiply the transformed weights."""
        if self.size == 1:
            return list(cells)
        points = _POINTS[self.products]
        every = polynomial.polyfromroots([p * p for p in points])
        results = [_combine(every, cells[0::2])]
        for point in points:
            # +p and -p share their sums over the even cells and over the odd ones.
            others = polynomial.polyfromroots([p * p for p in points if p != point])
            even, odd = _combine(others, cells[2::2]), _combine(others, cells[1:-1:2])
            results += [_combine((point, 1), (odd, even)), _combine((-point, 1), (odd, even))]
        return [*results, _combine(every, cells[1::2])]

    def of_outputs(self, products: Sequence[Expr]) -> list[Expr]:
        """From the products to `outputs` results."""
        if self.size == 1:
            return list(products)
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        by_parity = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
        results = []
        for power in range(self.outputs):
            ends = [products[0]] * (power == 0) + [products[-1]] * (power == self.outputs - 1)
            factors = [p**power for p in _POINTS[self.products]] + [1.0] * len(ends)
            results.append(_combine(factors, [*by_parity[power % 2], *ends]))
        return results


class Patch(NamedTuple):
    down: Transform
    across: Transform

    @property
    def points(self) -> int:
        return self.down.products * self.across.products

    @property
    def taps(self) -> int:
        return self.down.size * self.across.size

    def apply(
        self,
        transform: Callable[[Transform, Sequence[Expr]], list[Expr]],
        cell: Callable[[int], Expr],
        shape: tuple[int, int] | None = None,
    ) -> Iterator[list[Expr]]:
        """Transforms the columns of the patch's points, or of `shape`, and then the rows."""
        height, width = shape or (self.down.products, self.across.products)
        columns = [
            transform(self.down, [cell(row * width + column) for row in range(height)])
            for column in range(width)
        ]
        for row in zip(*columns, strict=True):
            yield transform(self.across, row)


def _combine(factors: Sequence[float] | Array, values: Sequence[Expr]) -> Expr:
    """The sum of products, begun with a factor of 1 if there is one, which needs no product."""
    terms = zip((round(float(factor), 12) for factor in factors), values, strict=True)
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = fma(value, factor, total)
    return total
