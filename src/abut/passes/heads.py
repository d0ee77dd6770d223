"""Lets a matrix product write its columns straight into a join that takes them head by head.

Placement cannot do this, since it moves whole buffers and keeps each row in one piece. Here each
head becomes a group of the product, and groups may lie anywhere. One product for queries, keys and
values is split into three.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from abut.ir.control import Block, blocks, walk
from abut.ir.move import Move
from abut.ir.operations import Convolution, Copy, IntegerConvolution, Operation, Window
from abut.ir.sizes import all_always, always, is_multiple, is_open, mean
from abut.ir.view import Buffer, Interval, View

_LEAST_COLUMNS = 16  # of a head. Fewer would leave the product's vectors mostly empty.


def write_heads_in_place(
    program: Block[Operation], is_chosen: Callable[[Copy], bool], outside: Collection[Buffer]
) -> None:
    """Replaces the moves that placement has left, where a product can do without them."""
    uses: dict[Buffer, list[tuple[object, View]]] = defaultdict(list)
    for work in walk(program):
        for view in work.views():
            uses[view.buffer].append((work, view))
    for block in blocks(program):
        joins = {x for x in block if isinstance(x, Copy) and x.placeable and is_chosen(x)}
        found: Block[Operation] = []
        for work in block:
            if isinstance(work, Convolution) and (buffer := work.target.buffer) not in outside:
                found += _split(work, [x for x in uses[buffer] if x[0] is not work], joins)
            else:
                found.append(work)
        block[:] = found


def _split(
    work: Convolution, uses: list[tuple[object, View]], joins: Collection[Copy]
) -> list[Convolution]:
    """A product for each move that it can replace, and one for the columns that others read."""
    if not any(reader in joins for reader, _ in uses) or not _is_plain_product(work):
        return [work]
    parts: list[tuple[Copy, Move, Convolution]] = []
    taken, others = list[range](), list[range]()
    for reader, view in uses:
        if (columns := _columns(view, work.target)) is None:
            return [work]
        moves = reader.moves if isinstance(reader, Copy) and reader in joins else []
        move = next((move for move in moves if move.source is view), None)
        if isinstance(reader, Copy) and move and (part := _in_place(work, move, columns)):
            parts.append((reader, move, part))
            taken.append(columns)
        else:
            others.append(columns)
    rest = [range(min(x.start for x in others), max(x.stop for x in others))] if others else []
    if not parts or sum(map(len, [*taken, *rest])) > len(set().union(*taken, *rest)):
        return [work]  # some column would be worked out twice
    for join, move, _ in parts:
        join.moves = [other for other in join.moves if other is not move]
    kept = [_part(work, columns, (*work.target.shape[:4], len(columns))) for columns in rest]
    return [*kept, *(part for _, _, part in parts)]


def _is_plain_product(work: Convolution) -> bool:
    """Whether it multiplies rows by one constant matrix, into a dense buffer of its own."""
    target = work.target
    return (
        work.weights.is_constant
        and not work.before.formula.terms
        and all(all_always(window, Window()) for window in work.windows)
        and always(target.shape[3], 1)
        and all_always(work.source.shape[:3], target.shape[:3])
        and (flat := target.reshape((target.size,))) is not None
        and flat.is_contiguous_along(0)
        and always(target.nbytes, target.buffer.nbytes)
    )


def _columns(view: View, matrix: View) -> range | None:
    """The columns of `matrix` that a view reads. None if it runs on into the next row."""
    size = matrix.dtype.itemsize
    row = matrix.shape[4] * size
    steps = [(n, step) for n, step in zip(view.shape, view.strides, strict=True) if mean(n) > 1]
    within = [(n, step) for n, step in steps if not is_multiple(step, row)]
    numbers = [first := view.offset % row, *(x for pair in within for x in pair)]
    if view.dtype != matrix.dtype or is_open(numbers) or min(numbers) < 0:
        return None
    stop = first + sum((n - 1) * step for n, step in within) + size
    return range(first // size, stop // size) if stop <= row else None


def _in_place(work: Convolution, move: Move, columns: range) -> Convolution | None:
    """The product of those columns, if it makes just the move's source and can write its target."""
    source, row = move.source, work.target.shape[4] * work.target.dtype.itemsize
    axes = [axis for axis in source.order() if not always(source.shape[axis], 1)]
    rows = [source.shape[axis] for axis in axes if mean(source.strides[axis]) >= row]
    heads = [source.shape[axis] for axis in axes[len(rows) :]]
    if len(rows) > 3 or len(heads) not in (1, 2) or any(move[2:]):
        return None
    shape = (*[1] * (3 - len(rows)), *rows, *[1] * (2 - len(heads)), *heads)
    count = math.prod(work.target.shape[:3])
    is_whole = always(math.prod(rows), count) and math.prod(heads) == len(columns)
    if not is_whole or heads[-1] < _LEAST_COLUMNS or move.target.dtype != source.dtype:
        return None
    if not all(x.reshape((*shape[:3], *x.shape[3:])) for x in (work.source, *work.after.operands)):
        return None
    part = _part(work, columns, shape)
    source, target = (view.transpose(axes).regroup(shape) for view in move[:2])
    is_same = all_always(
        (source.offset, *source.strides), (part.target.offset, *part.target.strides)
    )
    return replace(part, target=target) if is_same and target.is_contiguous_along(4) else None


def _part(work: Convolution, columns: range, shape: tuple[int, ...]) -> Convolution:
    """The product of some columns, with its rows and columns split as `shape` has them."""
    span, depth = Interval(columns.start, len(columns)), work.source.shape[4]

    def cut(view: View) -> View:
        return view.cut(4, span).regroup(shape)

    weights = work.weights.cut(4, span).regroup((1, 1, depth, *shape[3:]))
    if isinstance(work, IntegerConvolution):
        zeros = work.weight_zeros.broadcast((1, work.weights.shape[4]))
        work = replace(work, weight_zeros=zeros.cut(1, span).regroup(shape[3:]))
    return replace(
        work,
        target=cut(work.target),
        source=work.source.regroup((*shape[:3], 1, depth)).broadcast((*shape[:4], depth)),
        weights=weights.transpose((3, 0, 1, 2, 4)),
        after=work.after.map(cut),
    )
