"""Attention on the CPU.

The lanes follow the queries. So the softmax needs no sum across lanes, and keys and values are
read where they lie, one element at a time. Only a task's own queries and results are transposed.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from abut.compute.attention.softmax import level, normalised, weight
from abut.compute.map.functions import FUNCTIONS
from abut.compute.move.lanes import transposed
from abut.compute.product.tile import MOST_ROWS, Sums
from abut.compute.strips import ChainForm, KernelChain, Strip, row_at
from abut.ir.operations import EmptyRows
from abut.ir.spec import ceil_divide, round_up
from abut.lang import (
    F32,
    I32,
    Builder,
    Cpu,
    Expr,
    Pointer,
    Variable,
    fma,
    kernel,
    maximum,
    minimum,
)

KEYS = 8 * MOST_ROWS  # in a block, whose scores stay in the first level of cache
VECTORS = 2  # of queries in a task


class Form(NamedTuple):
    lanes: int
    rows: int  # of a register tile
    depth: int
    value_depth: int
    scoring: ChainForm
    empty_rows: EmptyRows

    @property
    def scratch_rows(self) -> list[int]:
        """For the queries, the results and the scores."""
        return [round_up(self.depth, self.lanes), round_up(self.value_depth, self.lanes), KEYS]


@kernel
def attend(k: Builder, form: Form) -> None:
    """Queries and target are (image, group, head, query, depth); keys and values have no head.

    The operands of the scoring are (image, group, head, key, query).
    """
    lanes, queries = form.lanes, k.reads("source")
    for image, group, head, block in k.tasks(4):
        first = block * (VECTORS * lanes)
        for is_wide in k.either(queries.extent(3) - first > lanes):
            _Task(k, form, VECTORS if is_wide else 1, (image, group, head), first).run()


class _Task:
    def __init__(
        self, k: Builder, form: Form, vectors: int, place: Sequence[Expr], first: Expr
    ) -> None:
        self.k, self.form, self.vectors, self.place, self.first = k, form, vectors, place, first
        self.width = vectors * form.lanes
        self.queries = Cpu(k).scratch(F32)
        self.results = self.queries + form.scratch_rows[0] * self.width
        self.scores = self.results + form.scratch_rows[1] * self.width

    def run(self) -> None:
        k, form, count = self.k, self.form, self.k.reads("keys").extent(2)
        self._take_queries()
        for offset in k.range(0, form.scratch_rows[1] * self.width, form.lanes):
            self.results.store(offset, k.constant(0.0, F32.vector(form.lanes)))
        tops, totals = self._variables(-math.inf), self._variables(0.0)
        for start in k.range(0, count, KEYS):
            size = minimum(count - start, KEYS)
            self._score(start, size)
            peaks = self._apply_scoring(start, size)
            # A block that a mask shuts out weighs nothing. NaN counts as weighing something.
            sizes = [
                weight(peak.value, level(maximum(top.value, peak.value))).bitcast(I32)
                for peak, top in zip(peaks, tops, strict=True)
            ]
            with k.when((sizes[0] | sizes[-1]).fold(operator.or_).differs(0)):
                self._add_values(start, size, self._weigh(size, peaks, tops, totals))
        self._give_results([total.value for total in totals])

    def _variables(self, initial: float) -> list[Variable]:
        return [self.k.variable(initial, F32.vector(self.form.lanes)) for _ in range(self.vectors)]

    def _squares(self, name: str, depth: int) -> Iterator[tuple[Expr, Strip, list[Pointer]]]:
        """Each square of queries by depth: its offset in scratch, its columns, and its rows.

        Beyond the last query, that one is repeated.
        """
        k, lanes = self.k, self.form.lanes
        tensor = k.reads(name) if name == "source" else k.writes(name)
        for vector in k.range(self.vectors):
            start, last = self.first + vector * lanes, tensor.extent(3) - 1
            rows = [tensor.at(*self.place, minimum(start + n, last)) for n in range(lanes)]
            for column in k.range(0, depth, lanes):
                strip = Strip(k, column, lanes)
                if depth % lanes:
                    strip = Strip.until(k, column, tensor.extent(4), lanes)
                yield column * self.width + vector * lanes, strip, rows

    def _take_queries(self) -> None:
        for offset, strip, rows in self._squares("source", self.form.depth):
            for number, column in enumerate(transposed([strip.load(row) for row in rows])):
                self.queries.store(offset + number * self.width, column)

    def _give_results(self, totals: Sequence[Expr]) -> None:
        lanes = self.form.lanes
        for row in self.k.range(self.form.value_depth):
            for number, total in enumerate(totals):
                offset = row * self.width + number * lanes
                value = normalised(self.results.load(offset, lanes), total, self.form.empty_rows)
                self.results.store(offset, value)
        for offset, strip, rows in self._squares("target", self.form.value_depth):
            columns = [self.results.load(offset + n * self.width, lanes) for n in range(lanes)]
            # Backwards, so that the last query's own result is written after its repeats'.
            for line, values in reversed(list(zip(rows, transposed(columns), strict=True))):
                strip.store(line, values)

    def _score(self, start: Expr, size: Expr) -> None:
        k, form, keys = self.k, self.form, self.k.reads("keys")
        for top in k.range(0, size, form.rows):
            numbers = (start + minimum(top + row, size - 1) for row in range(form.rows))
            rows = [keys.at(*self.place[:2], number) for number in numbers]
            sums = Sums(k, form.rows, self.vectors, form.lanes)
            unroll = 2 - form.depth % 2
            for depth in k.range(0, keys.extent(3), unroll):
                for column in (depth + extra for extra in range(unroll)):
                    sums.add(rows, column, self.queries + column * self.width)
            sums.store(self.scores + top * self.width, self.width)

    def _apply_scoring(self, start: Expr, size: Expr) -> list[Variable]:
        """Gives each query's largest score in the block."""
        k, lanes, peaks = self.k, self.form.lanes, self._variables(-math.inf)
        scoring, count = (
            KernelChain(k, "scoring", self.form.scoring, 4),
            k.reads("source").extent(3),
        )
        strips = [Strip.until(k, self.first + n * lanes, count, lanes) for n in range(self.vectors)]
        functions = [scoring.on(strip) for strip in strips]
        for key in k.range(size):
            for number, (peak, function) in enumerate(zip(peaks, functions, strict=True)):
                offset = key * self.width + number * lanes
                score = function(self.scores.load(offset, lanes), row_at(*self.place, start + key))
                if self.form.scoring.formula.terms:
                    self.scores.store(offset, score)
                peak.value = FUNCTIONS["maximum"](peak.value, score)
        return peaks

    def _weigh(
        self, size: Expr, peaks: list[Variable], tops: list[Variable], totals: list[Variable]
    ) -> list[Expr]:
        """Turns the scores into weights, and gives what the earlier sums are to be scaled by."""
        lanes, levels, factors = self.form.lanes, [], []
        for peak, top in zip(peaks, tops, strict=True):
            earlier, top.value = top.value, maximum(top.value, peak.value)
            levels.append(level(top.value))
            factors.append(weight(earlier, levels[-1]))
        sums = self._variables(0.0)
        for key in self.k.range(size):
            for number, total in enumerate(sums):
                offset = key * self.width + number * lanes
                value = weight(self.scores.load(offset, lanes), levels[number])
                self.scores.store(offset, value)
                total.value += value
        for total, factor, part in zip(totals, factors, sums, strict=True):
            total.value = total.value * factor + part.value
        return factors

    def _add_values(self, start: Expr, size: Expr, factors: list[Expr]) -> None:
        k, form, values, done = self.k, self.form, self.k.reads("values"), 0
        tiles = ceil_divide(form.value_depth, form.rows)
        heights = Counter((form.value_depth + n) // tiles for n in range(tiles))
        for height, count in heights.items():
            for top in k.range(done, done + height * count, height):
                sums, own = (
                    Sums(k, height, self.vectors, form.lanes),
                    self.results + top * self.width,
                )
                for key in k.range(size):
                    row = values.at(*self.place[:2], start + key) + top
                    sums.add([row + n for n in range(height)], 0, self.scores + key * self.width)
                for number, row_sums in enumerate(sums.rows):
                    for vector, total in enumerate(row_sums):
                        offset = number * self.width + vector * form.lanes
                        earlier = own.load(offset, form.lanes)
                        own.store(offset, fma(earlier, factors[vector], total.value))
            done += height * count
