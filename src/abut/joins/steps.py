"""A resolved join as moves, and those as steps for a device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from abut.compute.move.batch import Batch, BatchAxis, Column, Pair, column, columns
from abut.compute.move.conversions import can_cast, conversion_of, quant_words
from abut.compute.move.convert import Conversion
from abut.compute.move.lowering import is_large, lower_batch
from abut.ir.boxes import Boxes
from abut.ir.dtypes import DType, is_number
from abut.ir.spec import Shape
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import View
from abut.joins.request import Request, ResolvedJoin


class Slots(NamedTuple):
    """Which entry of a table of addresses is whose."""

    null: int  # holds zero
    whole: int
    first_part: int


class Operands(NamedTuple):
    """How steps find a join's arrays: each starts in `memory` where a slot of `addresses` says."""

    memory: View
    addresses: View
    slots: Slots


def is_kernel_type(dtype: DType) -> bool:
    """Objects, strings, dates and foreign byte orders are left to NumPy."""
    return dtype.isnative and is_number(dtype)


def has_kernels(join: ResolvedJoin, target: Target) -> bool:
    dtype, sources = join.output.dtype, join.headers.dtypes
    return is_kernel_type(dtype) and all(can_cast(source, dtype, target) for source in sources)


def lower_join(
    request: Request, join: ResolvedJoin, strides: Shape, operands: Operands, target: Target
) -> list[Step]:
    """The steps that fill an output which has `strides`."""
    memory = operands.memory
    views = {"source": memory, "target": memory, "addresses": operands.addresses}
    large = is_large(join.output.nbytes, target)
    steps = []
    for batch in input_moves(join, request, strides, operands.slots):
        steps += lower_batch(batch, views, target, large)
    if (gaps := gap_moves(join, strides, operands.slots)) and join.fill is not None:
        steps += lower_batch(gaps, {**views, "source": View.of_constant(join.fill)}, target, large)
    return steps


def gap_moves(join: ResolvedJoin, strides: Shape, slots: Slots) -> Batch | None:
    """Fills what no input covers, from one element at the null slot."""
    if join.layout.unfilled is None:
        return None
    copy, repeated = Conversion(join.output.dtype, join.output.dtype), [0] * len(strides)
    return _moves_into(join.layout.unfilled, strides, copy, Pair(slots.null, slots.whole), repeated)


def input_moves(
    join: ResolvedJoin, request: Request, strides: Shape, slots: Slots
) -> Iterator[Batch]:
    """A batch for each conversion that some input needs."""
    headers, output, count = join.headers, join.output, len(join.headers.dtype_indices)
    conversions, quants, words = headers.dtype_indices, request.input_quants(count), []
    if request.quants or output.quant:
        # One number for each type, by whether it is plain and whether it has the output's quant.
        conversions = conversions * 4 + [
            2 * (one is None) + (one == output.quant) for one in quants
        ]
        table = np.array([quant_words(one) for one in quants])
        words = [*columns(table), *quant_words(output.quant)]
    places = Pair(column(np.arange(count) + slots.first_part), slots.whole)
    sources = columns(headers.strides)
    remaining = headers.shapes.all(axis=1)
    while np.count_nonzero(remaining):
        first = int(remaining.argmax())
        chosen = remaining & (conversions == conversions[first])
        remaining ^= chosen
        dtype, quant = headers.dtypes[headers.dtype_indices[first]], quants[first]
        conversion = conversion_of(dtype, output.dtype, quant, output.quant)
        batch = _moves_into(join.layout.inputs, strides, conversion, places, sources)
        batch = batch._replace(quants=words).only(chosen)
        yield batch.reversed() if request.splits else batch


def _moves_into(
    boxes: Boxes, strides: Shape, conversion: Conversion, slots: Pair, sources: Sequence[Column]
) -> Batch:
    offsets = Pair(0, column(boxes.origins @ np.array(strides, np.int64)))
    axes = list(map(BatchAxis, sources, strides, columns(boxes.shapes)))
    return Batch(conversion, len(boxes.origins), slots, offsets, axes)
