"""Attention on a GPU. A group takes some queries through all the keys, a block at a time.

The threads form `TEAMS` teams. A team has a few queries, and each member has every `MEMBERS`-th key
of a block, and every `MEMBERS`-th vector of the results. Shared memory holds the queries, the
block's keys and then its values, and the weights.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from abut.compute.attention.softmax import level, normalised, weight
from abut.compute.digits import divide
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at
from abut.ir.operations import EmptyRows
from abut.ir.spec import round_up
from abut.lang import (
    F32,
    Builder,
    Expr,
    Pointer,
    Variable,
    fma,
    joined,
    kernel,
    maximum,
    minimum,
    select,
)

LANES, TEAMS, MEMBERS = 4, 16, 8
KEYS = LANES * MEMBERS
_VECTOR = F32.vector(LANES)
_WEIGHT_PITCH = KEYS + LANES


class Form(NamedTuple):
    own: int  # queries of a team
    depth: int
    value_depth: int
    scoring: ChainForm
    empty_rows: EmptyRows


def pitch(depth: int) -> int:
    """The length of a row in shared memory. One more vector avoids bank conflicts between rows."""
    return round_up(depth, KEYS) + LANES


def shared_floats(own: int, depth: int, value_depth: int) -> int:
    return TEAMS * own * (pitch(depth) + _WEIGHT_PITCH) + KEYS * pitch(max(depth, value_depth))


@kernel
def attend_in_groups(k: Builder, form: Form) -> None:
    """The views are as for `attend`, but the operands are (image, group, head, query, key)."""
    queries, keys, target = k.reads("source"), k.reads("keys"), k.writes("target")
    scoring, rows = KernelChain(k, "scoring", form.scoring, 4), TEAMS * form.own
    own_queries = k.shared(F32, shared_floats(form.own, form.depth, form.value_depth))
    weights = own_queries + rows * pitch(form.depth)
    block, count = weights + rows * _WEIGHT_PITCH, keys.extent(2)

    for (*place, tile), thread in k.groups(4, TEAMS * MEMBERS):
        (team, member), top = divide(thread, MEMBERS), tile * rows
        stage = functools.partial(_stage, k, team, member)
        numbers = [team + n * TEAMS for n in range(form.own)]
        cells = [weights + number * _WEIGHT_PITCH for number in numbers]
        positions = [minimum(top + number, queries.extent(3) - 1) for number in numbers]
        tops, totals = ([k.variable(x, F32) for _ in numbers] for x in (-math.inf, 0.0))
        columns = range(0, form.value_depth, KEYS)
        results = [[k.variable(0.0, _VECTOR) for _ in columns] for _ in numbers]
        stage("source", place, top, own_queries, rows, form.depth)

        for start in k.range(0, count, KEYS):
            stage("keys", place[:2], start, block, KEYS, form.depth)
            k.barrier()
            scores = _products(
                k, form, [own_queries + n * pitch(form.depth) for n in numbers], block, member
            )
            for lane in range(LANES):
                key = start + member + lane * MEMBERS
                function = scoring.on(Strip(k, minimum(key, count - 1), 1), row_at(0, 0, 0, 0))
                for own, position in zip(scores, positions, strict=True):
                    own[lane] = select(
                        key < count, function(own[lane], row_at(*place, position)), -math.inf
                    )
            peaks = _across_team(
                k, cells, member, [functools.reduce(maximum, x) for x in scores], maximum
            )
            stage("values", place[:2], start, block, KEYS, form.value_depth)
            for number, (peak, own) in enumerate(zip(peaks, scores, strict=True)):
                earlier, tops[number].value = tops[number].value, maximum(tops[number].value, peak)
                base = level(tops[number].value)
                factor, shares = weight(earlier, base), [weight(score, base) for score in own]
                totals[number].value = fma(totals[number].value, factor, sum(shares[1:], shares[0]))
                for result in results[number]:
                    result.value *= factor
                cells[number].store(member * LANES, joined(shares))
            k.barrier()
            _add_values(k, form, results, cells, block + member * LANES)
            k.barrier()

        sums = _across_team(k, cells, member, [x.value for x in totals], Expr.__add__)
        for row, total, own_results in zip(numbers, sums, results, strict=True):
            with k.when(top + row < queries.extent(3)):
                for column, result in zip(columns, own_results, strict=True):
                    value = normalised(result.value, total.splat(LANES), form.empty_rows)
                    strip = _strip(k, column + member * LANES, form.value_depth)
                    strip.store(target.at(*place, top + row), value)


def _strip(k: Builder, start: Expr, depth: int) -> Strip:
    if depth % KEYS:
        return Strip.until(k, start, k.constant(depth, start.type), LANES)
    return Strip(k, start, LANES)


def _stage(
    k: Builder,
    team: Expr,
    member: Expr,
    name: str,
    place: Sequence[Expr],
    first: Expr,
    staged: Pointer,
    rows: int,
    depth: int,
) -> None:
    """Brings rows into shared memory, with zeros beyond the tensor's ends."""
    tensor = k.reads(name)
    count = tensor.extent(len(place))
    for row in (team + step for step in range(0, rows, TEAMS)):
        line = tensor.at(*place, minimum(first + row, count - 1))
        for column in (member * LANES + step for step in range(0, depth, KEYS)):
            value = select(first + row < count, _strip(k, column, depth).load(line), 0.0)
            staged.store(row * pitch(depth) + column, value)


def _products(
    k: Builder, form: Form, queries: Sequence[Pointer], keys: Pointer, member: Expr
) -> list[list[Expr]]:
    """The dot product of each of a team's queries with each of one member's keys."""
    lines = [keys + (member + lane * MEMBERS) * pitch(form.depth) for lane in range(LANES)]
    sums = [[k.variable(0.0, F32) for _ in lines] for _ in queries]
    for first in k.range(0, form.depth, 2 * LANES):
        for column in (first, first + LANES):
            rights = [line.load(column, LANES) for line in lines]
            for query, totals in zip(queries, sums, strict=True):
                left = query.load(column, LANES)
                for right, total in zip(rights, totals, strict=True):
                    for lane in range(LANES):
                        total.value = fma(left.shuffle([lane]), right.shuffle([lane]), total.value)
    return [[total.value for total in totals] for totals in sums]


def _across_team(
    k: Builder,
    cells: Sequence[Pointer],
    member: Expr,
    values: Sequence[Expr],
    combine: Callable[[Expr, Expr], Expr],
) -> list[Expr]:
    """Combines the members' values for each query. The first query's weights are the scratch."""
    cells[0].store(member * LANES, joined([*values, *[values[0]] * (LANES - len(values))]))
    k.barrier()
    whole = functools.reduce(combine, (cells[0].load(n * LANES, LANES) for n in range(MEMBERS)))
    k.barrier()
    return [whole.shuffle([lane]) for lane in range(len(values))]


def _add_values(
    k: Builder, form: Form, results: list[list[Variable]], cells: Sequence[Pointer], values: Pointer
) -> None:
    for member in k.range(MEMBERS):
        weights = [row.load(member * LANES, LANES) for row in cells]
        for lane in range(LANES):
            line = values + (member + lane * MEMBERS) * pitch(form.value_depth)
            for column in range(len(results[0])):
                value = line.load(column * KEYS, LANES)
                for shares, own in zip(weights, results, strict=True):
                    own[column].value = fma(shares.shuffle([lane]), value, own[column].value)
