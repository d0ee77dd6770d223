"""Checks a model's inputs for missing data, before the first convolution reads them.

Winograd convolution mixes all the pixels of a patch, and merged groups multiply each other's
channels by zero. So both would spread a NaN, or a marker such as -9999, over its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from abut.ir.control import Block, Branch, Repeat, leaves
from abut.ir.operations import Chain, Compute, Convolution, MapReduce, Operation, Screen
from abut.ir.sizes import mean
from abut.ir.spec import FLOAT32, INT32
from abut.ir.view import Buffer, View

SCREEN = "(screen)"  # the label of the steps
_FEW = 16  # an operand with this many times fewer values than another is a factor or a mask


def with_screens(
    program: Block[Operation], given: Iterable[Buffer], alarm: View
) -> Block[Operation]:
    """Adds the steps that set `alarm` to 1 or 0, if some convolution may spread a NaN."""
    if not (suspects := [work for work in leaves(program) if _may_spread_nan(work)]):
        return program
    quiet = MapReduce(source=View.over(np.zeros(1, INT32)), target=alarm, label=SCREEN)
    return [quiet, *_ScreenInserter(set(given), alarm, suspects[-1]).follow(program, set())]


@dataclass
class _ScreenInserter:
    raw: set[Buffer]  # whose values have passed through no convolution
    alarm: View
    last: Operation

    def follow(
        self, block: Block[Operation], screened: set[tuple[View, Chain]]
    ) -> Block[Operation]:
        found: Block[Operation] = []
        for work in block:
            if isinstance(work, Repeat | Branch):
                work = work.with_bodies([self.follow(body, set(screened)) for body in work.bodies])
            elif self.raw:
                if _is_float_product(work) and work.source.buffer in self.raw:
                    found += self._screens(work, screened)
                if any(view.buffer in self.raw for view in _passed_on(work)):
                    self.raw.add(work.target.buffer)
                if work is self.last:
                    self.raw.clear()
            found.append(work)
        return found

    def _screens(self, work: Convolution, screened: set[tuple[View, Chain]]) -> list[Screen]:
        if (work.source, work.before) in screened or not work.source.size:
            return []
        screened.add((work.source, work.before))
        return [Screen(source=work.source, before=work.before, target=self.alarm, label=SCREEN)]


def _is_float_product(work: Operation) -> TypeGuard[Convolution]:
    return isinstance(work, Convolution) and work.weights.dtype == FLOAT32


def _may_spread_nan(work: Operation) -> bool:
    return (
        _is_float_product(work)
        and mean(math.prod(work.weights.shape[:3])) > 1
        and work.weights.is_constant
    )


def _passed_on(work: Operation) -> list[View]:
    """The inputs from which one odd value can reach the target. Indices and factors are not."""
    if not isinstance(work, Compute):
        return work.sources()
    inputs = [] if _is_float_product(work) else [work.source, *work.before.operands]
    largest = max(mean(x.distinct_bytes) / x.dtype.itemsize for x in work.sources())
    return [
        x
        for x in (*inputs, *work.after.operands)
        if _FEW * mean(x.distinct_bytes) >= largest * x.dtype.itemsize
    ]
