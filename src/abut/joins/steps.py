"""A resolved join as moves, and those as steps for a device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from abut.arrays.host import is_number
from abut.core.spec import DType, Quant, Shape
from abut.core.step import Step
from abut.core.target import Target
from abut.core.view import View
from abut.joins.boxes import Boxes
from abut.joins.request import Join, Request
from abut.kernels.moves.convert import Conversion
from abut.lowering.move_batch import Axis, Batch, Column, Pair, column, columns
from abut.lowering.moves import can_cast, conversion_of, is_large, lower_batch, quant_words


class Operands(NamedTuple):
    """How steps find a join's arrays: each starts in `memory` where a slot of `addresses` says."""

    memory: View
    addresses: View
    null_slot: int  # holds zero
    whole_slot: int
    first_part_slot: int


def is_kernel_type(dtype: DType) -> bool:
    """Objects, strings, dates and foreign byte orders are left to NumPy."""
    return dtype.isnative and is_number(dtype)


def has_kernels(join: Join, target: Target) -> bool:
    dtype, sources = join.output.dtype, join.headers.dtypes
    return is_kernel_type(dtype) and all(can_cast(source, dtype, target) for source in sources)


def lower_join(
    request: Request, join: Join, strides: Shape, operands: Operands, target: Target
) -> list[Step]:
    """The steps that fill an output which has `strides`."""
    memory = operands.memory
    views = {"source": memory, "target": memory, "addresses": operands.addresses}
    large = is_large(join.output.nbytes, target)
    steps = []
    for batch in _input_moves(join, request.quants, strides, operands):
        steps += lower_batch(batch.reversed() if request.splits else batch, views, target, large)
    if join.layout.unfilled is not None and join.fill is not None:
        copy, repeated = Conversion(join.fill.dtype, join.fill.dtype), [0] * len(strides)
        slots = Pair(operands.null_slot, operands.whole_slot)
        batch = _moves_into(join.layout.unfilled, strides, copy, slots, repeated)
        steps += lower_batch(batch, {**views, "source": View.of_constant(join.fill)}, target, large)
    return steps


def _input_moves(
    join: Join, quants: Sequence[Quant | None], strides: Shape, operands: Operands
) -> Iterator[Batch]:
    """A batch for each conversion that some input needs."""
    headers, output, count = join.headers, join.output, len(join.headers.types)
    kinds, words = headers.types, []
    if quants or output.quant:
        quants = quants or [None] * count
        kinds = kinds * 4 + [2 * (one is None) + (one == output.quant) for one in quants]
        table = np.array([quant_words(one) for one in quants])
        words = [*columns(table), *quant_words(output.quant)]
    slots = Pair(column(np.arange(count) + operands.first_part_slot), operands.whole_slot)
    sources = columns(headers.strides)
    remaining = headers.shapes.all(axis=1)
    while np.count_nonzero(remaining):
        first = int(remaining.argmax())
        chosen = remaining & (kinds == kinds[first])
        remaining ^= chosen
        dtype, quant = headers.dtypes[headers.types[first]], quants[first] if quants else None
        conversion = conversion_of(dtype, output.dtype, quant, output.quant)
        batch = _moves_into(join.layout.inputs, strides, conversion, slots, sources)
        yield batch._replace(quants=words).only(chosen)


def _moves_into(
    boxes: Boxes, strides: Shape, conversion: Conversion, slots: Pair, sources: Sequence[Column]
) -> Batch:
    offsets = Pair(0, column(boxes.origins @ np.array(strides, np.int64)))
    axes = list(map(Axis, sources, strides, columns(boxes.shapes)))
    return Batch(conversion, len(boxes.origins), slots, offsets, axes)
