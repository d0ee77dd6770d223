"""What operator rules work with: they take views, record operations, and return views.

Every new tensor gets a dense buffer of its own here; placement later moves it into a join. Data
movement on constants is done at once, so the same rules fold shape arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from abut.ir.dtypes import DType
from abut.ir.errors import ShapeError
from abut.ir.formula import IDENTITY, Formula, Symbol
from abut.ir.move import Move
from abut.ir.operations import Chain, Copy, Operation, Sweep
from abut.ir.spec import FLOAT32, Shape
from abut.ir.view import Buffer, View, dense_strides, reshaped_strides
from abut.operators.limits import check_shape

NO_CHAIN = Chain()


@dataclass
class Scope:
    given: set[Buffer] = field(default_factory=set)  # the caller's inputs
    operations: list[Operation] = field(default_factory=list)
    # Of the node at hand: its name, and the fused arithmetic that its rule has not yet taken on.
    label: str = ""
    before: Chain = NO_CHAIN
    after: Chain = NO_CHAIN

    def new(self, shape: Shape, order: Sequence[int] | None = None, dtype: DType = FLOAT32) -> View:
        check_shape(shape, dtype.itemsize)
        return View.dense(shape, dtype, order)

    def new_image(self, shape: Shape) -> View:
        """A float32 tensor whose axis 1, the channels, lies innermost."""
        return self.new(shape, channels_last(len(shape)))

    def record(self, operation: Operation) -> None:
        if 0 not in operation.target.shape:
            operation.label = self.label
            self.operations.append(operation)

    def prologue(self, source: View) -> View:
        """Does the arithmetic fused before the node as a pass of its own."""
        (formula, operands), self.before = self.before, NO_CHAIN
        return source if formula == IDENTITY else self.apply(formula, [source, *operands])

    def epilogue(self, shape: Shape, first: Chain = NO_CHAIN) -> Chain:
        """`first` and then the node's fused arithmetic, unless that would enlarge the result."""
        chain = first
        if fits(self.after, shape):
            chain, self.after = followed_by(first, self.after), NO_CHAIN
        return chain.map(lambda operand: operand.broadcast(shape))

    def fill(
        self, target: View, moves: list[Move], placeable: bool = False, axis: int | None = None
    ) -> View:
        """Writes all of `target`, a new tensor, by `moves`."""
        moves = [move for move in moves if 0 not in move.target.shape]
        if all(m.source.buffer.constant is not None and m.source_quant is None for m in moves):
            target.buffer.constant = np.empty(target.buffer.nbytes, np.uint8)
            with np.errstate(all="ignore"):
                for move in moves:
                    move.target.values()[...] = move.source.values()
        else:
            self.record(Copy(target=target, moves=moves, placeable=placeable, axis=axis))
        return target

    def copy(self, source: View, order: Sequence[int] | None, dtype: DType | None = None) -> View:
        dtype = source.dtype if dtype is None else dtype
        return self.spread(source, self.new(source.shape, order, dtype))

    def spread(self, source: View, target: View) -> View:
        """Copies into a new tensor whose axes are the source's, some of them merged."""
        return self.fill(target, [Move(source, target.regroup(source.shape))])

    def reshape(self, source: View, shape: Shape) -> View:
        """A view if strides allow; else a copy, with channels last if the source has them so."""
        if (view := source.reshape(shape)) is not None:
            return view
        order = None
        rank = len(source.shape)
        if len(shape) > 2 and [a for a in source.order() if source.shape[a] > 1][-1] < rank - 2:
            wanted = dense_strides(shape, 1, channels_last(len(shape)))
            if (strides := reshaped_strides(shape, wanted, source.shape)) is not None:
                order = source.restride(source.shape, strides).order()
        return self.copy(source, order).regroup(shape)

    def order_of(self, views: Sequence[View], shape: Shape) -> list[int] | None:
        """The memory order for a result of `shape`: that of the largest view computed here."""

        def weight(view: View) -> tuple[bool, bool, int]:
            is_constant = view.buffer.constant is not None
            is_large = view.distinct_bytes * 16 >= math.prod(shape)
            return not is_constant, is_large and view.buffer not in self.given, view.distinct_bytes

        peers = [view for view in views if len(view.shape) == len(shape)]
        return max(peers, key=weight).order() if peers else None

    def apply(self, formula: Formula, views: Sequence[View], dtype: DType = FLOAT32) -> View:
        """Elementwise work, with NumPy's broadcasting."""
        shape = broadcast_shapes([view.shape for view in views])
        target = self.new(shape, self.order_of(views, shape), dtype)
        source, *operands = (view.broadcast(shape) for view in views)
        self.record(Sweep(target=target, source=source, before=Chain(formula, tuple(operands))))
        return target

    def finish(self, source: View, chain: Chain) -> View:
        """A rule's last elementwise pass, which takes the node's fused arithmetic along."""
        chain = self.epilogue(source.shape, chain)
        return self.apply(chain.formula, [source, *chain.operands])

    def reduce(
        self,
        reduction: str,
        source: View,
        axes: Sequence[int],
        before: Chain = NO_CHAIN,
        after: Chain = NO_CHAIN,
        dtype: DType = FLOAT32,
    ) -> View:
        """The reduced axes stay, with extent 1."""
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
        target = self.new(shape, source.order(), dtype)
        before = before.map(lambda operand: operand.broadcast(source.shape))
        after = after.map(lambda operand: operand.broadcast(shape))
        self.record(
            Sweep(target=target, source=source, before=before, after=after, reduction=reduction)
        )
        return target


def chain(function: Callable[..., Symbol], *operands: View) -> Chain:
    """`function` takes the passing value and then the operands."""
    return Chain(Formula.of(function, 1 + len(operands)), operands)


def followed_by(first: Chain, second: Chain) -> Chain:
    if IDENTITY in (first.formula, second.formula):
        return second if first.formula == IDENTITY else first
    return Chain(first.formula.then(second.formula), first.operands + second.operands)


def scalar(number: float, dtype: DType = FLOAT32) -> View:
    return View.over(np.array(number, dtype))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def fits(chain: Chain, shape: Shape) -> bool:
    """Whether the operands broadcast to `shape` without enlarging it."""
    return broadcast_shapes([shape, *(operand.shape for operand in chain.operands)]) == shape


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ShapeError(
                    f"the shapes {', '.join(map(str, shapes))} do not broadcast together"
                )
    return tuple(result)
