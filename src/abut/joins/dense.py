"""Recognises the joins that need no plan: plain copies of dense inputs of one type.

Ragged batches and growing caches have new shapes at every call, and planning each would cost more
than copying it. The walk has compared the inputs, so in what passes here the rules find no fault.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from abut.arrays.host import byte_strides, numpy_dtype
from abut.core.spec import Array, DType, Shape
from abut.core.view import dense_strides
from abut.joins.request import Fill, Request, stored_fill
from abut.joins.steps import is_kernel_type
from abut.kernels.moves import walk

# A plan does pay if the inputs interleave in very many rows, and those are narrow.
_MANY_ROWS, _NARROW_BYTES = 1 << 16, 32


class DenseJoin(NamedTuple):
    shape: Shape
    dtype: DType
    rows: int = 1  # in how many pieces each input lies in the output
    fill: int | None = None  # the bits of the element that pads each input

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def edits_table(self) -> bool:
        return self.rows > 1 or self.fill is not None

    def edit(self, table: Array) -> None:
        """Turns what the walk wrote into what `abut.kernels.moves.dense` reads."""
        if self.fill is not None:
            table[walk.FILL] = self.fill
        elif self.rows > 1:
            count = table.item(walk.PARTS)
            table[walk.FIRST_PART + count : walk.FIRST_PART + 2 * count + 1] //= self.rows


def recognise(request: Request, first: Any, whole: Any, table: Array) -> DenseJoin | None:
    """`first` is the first of the inputs that the walk has described in `table`."""
    dtype = numpy_dtype(first.dtype)
    if not table.item(walk.TOTAL_BYTES) or not is_kernel_type(dtype):
        return None
    join = (_joined if request.pad is None else _padded)(request, tuple(first.shape), dtype, table)
    if join is None or whole is None:
        return join
    wanted = (join.shape, first.dtype, dense_strides(join.shape, dtype.itemsize))
    return join if (whole.shape, whole.dtype, byte_strides(whole)) == wanted else None


def _joined(request: Request, shape: Shape, dtype: DType, table: Array) -> DenseJoin | None:
    """Inputs that differ in nothing but their length along the axis."""
    stacks, nbytes = request.kind == "stack", table.item(walk.TOTAL_BYTES)
    rank = len(shape) + stacks
    if not request.is_copy or not -rank <= request.axis < rank:
        return None
    axis = request.axis % rank
    before, after = shape[:axis], shape[axis + 1 - stacks :]
    rows = math.prod(before)
    is_narrow = rows * table.item(walk.PARTS) > max(_MANY_ROWS, nbytes // _NARROW_BYTES)
    if table.item(walk.VARYING) not in (0, (not stacks) << axis) or (rows > 1 and is_narrow):
        return None
    length = nbytes // (rows * math.prod(after) * dtype.itemsize)
    return DenseJoin((*before, length, *after), dtype, rows)


def _padded(request: Request, shape: Shape, dtype: DType, table: Array) -> DenseJoin | None:
    """A stack of sequences, each padded at its end."""
    is_batch = (request.kind, request.axis, request.pad) == ("stack", 0, "end")
    if not (is_batch and shape and dtype.itemsize <= 8 and request._replace(pad=None).is_copy):
        return None
    if table.item(walk.VARYING) not in (0, 1) or request.fill is None:
        return None
    length = table.item(walk.MOST_BYTES) // (math.prod(shape[1:]) * dtype.itemsize)
    bits = _bits(request.fill, dtype)
    return DenseJoin((table.item(walk.PARTS), length, *shape[1:]), dtype, fill=bits)


@functools.lru_cache
def _bits(fill: Fill, dtype: DType) -> int:
    return int(stored_fill(fill.value, dtype, None).view(f"i{dtype.itemsize}"))
