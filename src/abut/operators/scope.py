"""What operator rules work with: they take views, record operations, and return views.

Every new tensor gets a dense buffer of its own here; placement later moves it into a join. Work on
constants is done at once, so the same rules fold constants and shape arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abut.ir.control import Block, Branch, Repeat
from abut.ir.derived import has_entries, of_entries, tabulated
from abut.ir.dtypes import DType
from abut.ir.errors import Error
from abut.ir.formula import IDENTITY, Symbol
from abut.ir.move import Move
from abut.ir.network import Node
from abut.ir.operations import NO_CHAIN, Chain, Check, Copy, Lookup, MapReduce, Operation
from abut.ir.sizes import mean
from abut.ir.spec import FLOAT32, INT32, INT64, Shape
from abut.ir.view import Buffer, View, aligned_bytes, dense_strides, reshaped_strides
from abut.operators.checks import bad_index, broadcast_shapes, check_indices, fit
from abut.operators.folding import fold
from abut.operators.limits import check_shape
from abut.operators.shape_folding import folded


class Checked(NamedTuple):
    """An index that a kernel checks: its node, and how to make the error for a bad one."""

    node: Node
    error: Callable[[int, int], Error]  # from the index and the extent
    extent: int


class NewTensor(NamedTuple):
    """A new tensor, the epilogue of its kernel, and any arithmetic that needs a later step."""

    target: View
    epilogue: Chain
    rest: Chain


class Room(NamedTuple):
    """Storage whose first `length` positions along `axis` hold an input. The others are spare."""

    storage: View
    axis: int
    length: int


class NeedsRoom(Exception):
    """A join does not fit in its input's spare room. The runner grows that, and plans again."""

    def __init__(self, extra: int) -> None:
        self.extra = extra  # positions beyond its length


@dataclass
class Scope:
    """Records the operations of one plan."""

    given: set[Buffer] = field(default_factory=set)  # the caller's inputs
    has_control_flow: bool = True  # whether the device can branch and loop
    deepest_head: int = 0  # the largest head that the device's attention kernel takes
    rooms: dict[View, Room] = field(default_factory=dict)  # spare room that no join has used
    operations: Block[Operation] = field(default_factory=list)
    node: Node = field(default_factory=lambda: Node("", "", [], []))  # whose rule is running
    applied: list[tuple[Node, list[View]]] = field(default_factory=list)  # with its outputs
    rules_applied: int = 0  # counts even the rules whose work was dropped
    fault: View = field(default_factory=lambda: View.dense((3,), INT32))
    checked: list[Checked] = field(default_factory=list)  # by `Check.number`, from 1

    def new(self, shape: Shape, order: Sequence[int] | None = None, dtype: DType = FLOAT32) -> View:
        check_shape(shape, dtype.itemsize)
        return View.dense(shape, dtype, order)

    def output(
        self, shape: Shape, order: Sequence[int] | None, dtype: DType, first: Chain, after: Chain
    ) -> NewTensor:
        """A new tensor for sums of `dtype`, which pass through `first` and then `after`.

        `after` was fused before shapes were known. If it broadcasts to a larger shape, it cannot be
        an epilogue, and is handed back as `rest`.
        """
        chain, rest = (
            (first.then(after), NO_CHAIN) if fit(after.operands, shape) else (first, after)
        )
        target = self.new(shape, order, chain.dtype(dtype))
        return NewTensor(target, chain.map(lambda operand: operand.broadcast(shape)), rest)

    def record(self, work: Operation | Repeat[Operation] | Branch[Operation]) -> None:
        if not isinstance(work, Operation) or 0 not in work.target.shape:
            work.label = self.node.name
            self.operations.append(work)

    def make(self, result: View, *operations: Operation) -> View:
        """Records the operations that write a new tensor, or does them if their inputs allow."""
        operations = tuple(work for work in operations if 0 not in work.target.shape)
        sources = [view for work in operations for view in work.sources()]
        is_fixed = result.is_fixed and all(work.target.is_fixed for work in operations)
        if is_fixed and all(view.is_constant for view in sources):
            result.buffer.constant = aligned_bytes(result.buffer.nbytes)
            for work in operations:
                fold(work)
        elif is_fixed and all(map(has_entries, sources)) and (known := folded(result, operations)):
            return known
        else:
            for work in operations:
                self.record(work)
        return result

    @contextmanager
    def block(self) -> Iterator[Block[Operation]]:
        """Records into a new list for a while, as the body of a branch or a loop needs."""
        outer, self.operations = self.operations, []
        try:
            yield self.operations
        finally:
            self.operations = outer

    def fill(
        self, target: View, moves: list[Move], placeable: bool = False, axis: int | None = None
    ) -> View:
        """Writes all of `target`, a new tensor, by `moves`."""
        moves = [move for move in moves if 0 not in move.target.shape]
        return self.make(target, Copy(target=target, moves=moves, placeable=placeable, axis=axis))

    def overwrite(self, target: View, source: View, placeable: bool = False) -> View:
        """Records a copy. Unlike `fill`, it is never folded, even if the source is a constant."""
        self.record(Copy(target=target, moves=[Move(source, target)], placeable=placeable))
        return target

    def copy(self, source: View, order: Sequence[int] | None, dtype: DType | None = None) -> View:
        dtype = source.dtype if dtype is None else dtype
        return self.copy_into(source, self.new(source.shape, order, dtype))

    def copy_into(self, source: View, target: View) -> View:
        """Copies into a new tensor whose axes are the source's, some of them merged."""
        return self.fill(target, [Move(source, target.regroup(source.shape))])

    def reshape(self, source: View, shape: Shape) -> View:
        """A view if strides allow; else a copy, with channels last if the source has them so."""
        if (view := source.reshape(shape)) is not None:
            return view
        order = None
        rank = len(source.shape)
        if (
            len(shape) > 2
            and [a for a in source.order() if mean(source.shape[a]) > 1][-1] < rank - 2
        ):
            wanted = dense_strides(shape, 1, channels_last(len(shape)))
            if (strides := reshaped_strides(shape, wanted, source.shape)) is not None:
                order = source.restride(source.shape, strides).order()
        return self.copy(source, order).regroup(shape)

    def order_of(self, views: Sequence[View], shape: Shape) -> list[int] | None:
        """The memory order for a result of `shape`: that of the largest view computed here."""

        def weight(view: View) -> tuple[bool, bool, float]:
            is_large = mean(view.distinct_bytes) * 16 >= mean(math.prod(shape))
            is_own = view.buffer not in self.given
            return view.buffer.constant is None, is_large and is_own, mean(view.distinct_bytes)

        peers = [view for view in views if len(view.shape) == len(shape)]
        return max(peers, key=weight).order() if peers and len(shape) > 1 else None

    def apply(self, chain: Chain, x: View) -> View:
        """Elementwise work, with NumPy's broadcasting."""
        if chain.formula == IDENTITY:
            return x
        views = [x, *chain.operands]
        shape = broadcast_shapes([view.shape for view in views])
        target = self.new(shape, self.order_of(views, shape), chain.dtype(x.dtype))
        return self.make(target, map_into(target, chain, x))

    def map(self, function: Callable[..., Symbol], x: View, *operands: View) -> View:
        return self.apply(Chain.of(function, *operands), x)

    def reduce(
        self,
        reduction: str,
        source: View,
        axes: Sequence[int],
        before: Chain = NO_CHAIN,
        after: Chain = NO_CHAIN,
    ) -> View:
        """The reduced axes stay, with extent 1."""
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
        target = self.new(shape, source.order(), after.dtype(before.dtype(source.dtype)))
        before = before.map(lambda operand: operand.broadcast(source.shape))
        after = after.map(lambda operand: operand.broadcast(shape))
        work = MapReduce(
            target=target, source=source, before=before, after=after, reduction=reduction
        )
        return self.make(target, work)

    def lookup(
        self,
        indices: Sequence[View],
        extents: Sequence[int],
        shape: Shape,
        error: Callable[..., Error] = bad_index,
    ) -> Lookup:
        """Indices for a kernel that walks `shape`.

        Constant indices are checked now. The kernel checks the others.
        """
        indices = [self.map(_widened, x) if x.dtype not in (INT32, INT64) else x for x in indices]
        pairs, check = list(zip(indices, extents, strict=True)), None
        for view, extent in pairs:
            if view.is_constant:
                check_indices(view.values(), extent, error)
            elif extent == 0 and view.size:
                raise error(0, extent)
        if any(not view.is_constant or (view.values() < 0).any() for view in indices):
            check = Check(self.fault, len(self.checked) + 1)
            for extent in extents:
                self.checked.append(Checked(self.node, error, extent))
        return Lookup(tuple(view.broadcast(shape) for view in indices), check)


def _widened(index: Symbol) -> Symbol:
    return index.cast(INT64)


def map_into(target: View, chain: Chain, x: View) -> MapReduce:
    before = chain.map(lambda operand: operand.broadcast(target.shape))
    return MapReduce(target=target, source=x.broadcast(target.shape), before=before)


def scalar(number: float, dtype: DType = FLOAT32) -> View:
    return of_entries([number], (), dtype)


def positions(extent: int, axis: int, rank: int, dtype: DType = INT32) -> View:
    """0, 1, 2 and so on along one axis of `rank`."""
    check_shape((extent,), 2 * dtype.itemsize)  # with room for what is made from it
    counted = tabulated(np.arange, (extent,), dtype, 0, extent, 1, dtype)
    return counted.with_unit_axes(other for other in range(rank) if other != axis % rank)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]
