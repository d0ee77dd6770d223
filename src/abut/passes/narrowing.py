"""Stores the tensors between layers in 16 bits, by putting casts into the operations' chains.

Only feature maps and the operands of products are narrowed. Positions, masks, statistics, and what
a norm or a softmax reads stay in float32, since they may need its range or its digits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

from abut.compute.attention.lowering import takes_fragments
from abut.compute.halves import casting, is_layer, stores_halves
from abut.ir.control import Block, leaves, walk
from abut.ir.derived import Derived
from abut.ir.dtypes import DType
from abut.ir.formula import Formula, quick_cast
from abut.ir.operations import (
    Attend,
    Chain,
    Compute,
    Convolution,
    Copy,
    MapReduce,
    Operation,
    Pool,
    Resample,
    Screen,
)
from abut.ir.sizes import all_always, always, is_multiple, mean
from abut.ir.spec import FLOAT32
from abut.ir.target import Target
from abut.ir.view import Buffer, View

_LEAST_BYTES = 8 << 10


def narrow(
    program: Block[Operation], precision: DType, device: Target, outside: Collection[Buffer]
) -> None:
    """Rewrites the operations. The buffers that are `outside` belong to the caller."""
    if not stores_halves(device, precision):
        return
    operations = leaves(program)
    chosen = _between_layers(operations).difference(outside, _barred(program, device, precision))
    twins = {buffer: Buffer(buffer.nbytes // 2) for buffer in chosen}

    def narrowed(view: View) -> View:
        if view.buffer not in twins:
            return view
        strides = tuple(stride // 2 for stride in view.strides)
        return View(twins[view.buffer], view.offset // 2, view.shape, strides, precision)

    for work in operations:
        if isinstance(work, Compute) and not isinstance(work, Attend):  # which casts for itself
            work.before = _widening(work.before, work.source.buffer in twins, twins)
            work.after = _widening(work.after, False, twins)
            if work.target.buffer in twins:
                work.after = work.after.then(casting(precision))
        work.relocate(narrowed)


def _widening(chain: Chain, is_narrow: bool, narrow: Collection[Buffer]) -> Chain:
    flags = (is_narrow, *(view.buffer in narrow for view in chain.operands))
    return Chain(_with_wide_inputs(chain.formula, flags), chain.operands) if any(flags) else chain


@functools.lru_cache(1024)
def _with_wide_inputs(formula: Formula, flags: tuple[bool, ...]) -> Formula:
    return Formula.of(
        lambda *inputs: formula(
            *(quick_cast(x, FLOAT32) if flag else x for x, flag in zip(inputs, flags, strict=True))
        ),
        formula.arity,
    )


def _narrowable(work: object, device: Target, precision: DType) -> list[View]:
    """Those of its views that may have 16 bits."""
    if isinstance(work, Attend) and takes_fragments(work, device, precision):
        return [work.source, work.keys, work.values, work.target]
    if isinstance(work, Convolution) and work.weights.is_constant:
        return work.views() if type(work) is Convolution else []
    return work.views() if isinstance(work, Copy | Pool | Resample | Screen | MapReduce) else []


def _between_layers(operations: Sequence[Operation]) -> set[Buffer]:
    early, late = set[Buffer](), set[Buffer]()  # before some layer, and after one
    for work in reversed(operations):
        if is_layer(work) or work.target.buffer in early:
            early.update(view.buffer for view in work.sources())
    for work in operations:
        if is_layer(work) or any(view.buffer in late for view in work.sources()):
            late.add(work.target.buffer)
    layers = list(filter(is_layer, operations))
    map_reduces = [work for work in operations if isinstance(work, MapReduce)]
    filters = [*layers, *(work for work in operations if isinstance(work, Pool | Resample))]
    reductions = [x for x in map_reduces if not all_always(x.source.shape, x.target.shape)]

    # A mean over a convolution's map, as in squeeze-and-excitation, needs no more digits.
    exact = {view.buffer for work in reductions for view in work.views()}
    exact -= {x.target.buffer for x in layers if math.prod(x.weights.shape[1:3]) > 1}
    exact |= {work.target.buffer for work in map_reduces} - {work.source.buffer for work in filters}
    rounded_anyway = {work.source.buffer for work in layers if not work.before.formula.terms}
    return (early & late) - exact | rounded_anyway


def _barred(program: Block[Operation], device: Target, precision: DType) -> Iterator[Buffer]:
    for work in walk(program):
        able = set(_narrowable(work, device, precision))
        for view in work.views():
            buffer = view.buffer
            is_made = buffer.constant is None and not isinstance(buffer, Derived)
            is_worth = is_made and view.dtype == FLOAT32 and mean(buffer.nbytes) >= _LEAST_BYTES
            if not (view in able and is_worth and (device.is_cpu or _stays_aligned(view, device))):
                yield buffer
        yield from getattr(work, "cursors", ())


def _stays_aligned(view: View, device: Target) -> bool:
    """A GPU reads and writes a row element by element unless it starts on a vector."""
    pairs = zip(view.shape, view.strides, strict=True)
    steps = [stride for extent, stride in pairs if not (always(extent, 1) or always(stride, 4))]
    return all(is_multiple(nbytes, 2 * device.vector_bytes) for nbytes in (view.offset, *steps))
