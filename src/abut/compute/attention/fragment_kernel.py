"""Attention on a GPU's matrix units, with 16-bit operands and a softmax in float32.

A warp takes 16 queries, as left fragments, through all the keys. The sums of one product are laid
out as the left fragments of the next, so scores never leave their registers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abut.compute.attention.softmax import level, normalised, weight
from abut.compute.digits import digits
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at
from abut.ir.operations import EmptyRows
from abut.lang import (
    F32,
    I32,
    Builder,
    Expr,
    Fragment,
    Type,
    fma,
    from_neighbour,
    joined,
    kernel,
    maximum,
    minimum,
    select,
)

WARPS, QUERIES = 4, 16  # in a group, and in each warp
DEPTH_UNIT = 32  # elements of a head that the four threads of a quad read at once
_KEYS, _QUADS, _MEMBERS = 32, 8, 4


class Form(NamedTuple):
    operand: Type
    stored: tuple[Type, ...]  # of the queries, the keys, the values and the target
    depth: int
    value_depth: int
    scoring: ChainForm
    empty_rows: EmptyRows


@kernel
def attend_fragments(k: Builder, form: Form) -> None:
    """The views are as for `attend_in_groups`."""
    queries, keys, values = map(k.reads, ("source", "keys", "values"), form.stored)
    target, scoring = k.writes("target", form.stored[3]), KernelChain(k, "scoring", form.scoring, 4)
    count, each, lanes = keys.extent(2), form.value_depth // _QUADS, DEPTH_UNIT // _MEMBERS

    def operands(loaded: Expr) -> Expr:
        return loaded if loaded.type.scalar == form.operand else loaded.quick_cast(form.operand)

    for (*place, tile), thread in k.groups(4, WARPS * _QUADS * _MEMBERS):
        warp, quad, member = digits(thread, [_QUADS, _MEMBERS])
        top, starts = (tile * WARPS + warp) * QUERIES + quad, range(0, form.depth, DEPTH_UNIT)
        # A thread that lies past the last query repeats that query.
        rows = [minimum(top + n * _QUADS, queries.extent(3) - 1) for n in range(2)]
        lefts = []
        for start in starts:
            lines = (queries.at(*place, row) + member * lanes for row in rows)
            upper, lower = (operands(line.load(start, lanes)).bitcast(I32) for line in lines)
            lefts += [upper.shuffle([n, n + 4, n + 1, n + 5], lower) for n in (0, 2)]
        tops, totals = ([k.variable(x, F32) for _ in rows] for x in (-math.inf, 0.0))
        results = [Fragment.of_sums(k) for _ in range(each)]

        for first in k.range(0, count, _KEYS):
            firsts = [first + n for n in range(0, _KEYS, _QUADS)]
            own_keys = [one + 2 * member + n for one in firsts for n in range(2)]
            lines = (values.at(*place[:2], minimum(key, count - 1)) for key in own_keys)
            own_values = [operands(line.load(quad * each, each)) for line in lines]
            sums = [Fragment.of_sums(k) for _ in firsts]
            for total, one in zip(sums, firsts, strict=True):
                line = keys.at(*place[:2], minimum(one + quad, count - 1)) + member * lanes
                words = joined([operands(line.load(n, lanes)).bitcast(I32) for n in starts])
                for n, left in enumerate(lefts):
                    total.add_product(left, words.shuffle([2 * n, 2 * n + 1]), form.operand)

            weights, factors = [], []
            for number, row in enumerate(rows):
                products = (x.value.shuffle([2 * number + n]) for x in sums for n in range(2))
                scores = []
                for key, product in zip(own_keys, products, strict=True):
                    score = scoring.on(Strip(k, minimum(key, count - 1), 1), row_at(0, 0, 0, 0))
                    scores.append(
                        select(key < count, score(product, row_at(*place, row)), -math.inf)
                    )
                peak, earlier = _across_quad(scores, maximum), tops[number].value
                tops[number].value = maximum(earlier, peak)
                base = level(tops[number].value)
                factors.append(weight(earlier, base))
                shares = joined([weight(score, base) for score in scores])
                totals[number].value = fma(
                    totals[number].value, factors[-1], shares.fold(Expr.__add__)
                )
                weights.append(operands(shares).bitcast(I32))

            for column, result in enumerate(results):
                result.value *= joined(factors).shuffle([0, 0, 1, 1])
                right = joined([one.shuffle([column]) for one in own_values]).bitcast(I32)
                for n in (0, 2):
                    left = weights[0].shuffle([n, n + 4, n + 1, n + 5], weights[1])
                    result.add_product(left, right.shuffle([n, n + 1]), form.operand)

        for number, row in enumerate(rows):
            whole = _across_quad([totals[number].value], Expr.__add__).splat(2 * each)
            parts = [x.value.shuffle([2 * number + n]) for n in range(2) for x in results]
            found = normalised(joined(parts), whole, form.empty_rows)
            found = found if form.stored[3] == F32 else operands(found)
            target.at(*place, row).store(member * (2 * each), found)


def _across_quad(values: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    value = functools.reduce(combine, values)
    for distance in (1, 2):
        value = combine(value, from_neighbour(value, distance))
    return value
