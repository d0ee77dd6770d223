"""What the lowering of every operation shares: the step list, constants, and fused chains."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from abut.compute.map.lookup import Indexing
from abut.compute.move import gpu_lowering as gpu_moves
from abut.compute.move.conversions import can_cast
from abut.compute.move.lowering import lower_moves
from abut.compute.packing import PackedWeights, arranged
from abut.compute.strips import TABLE, Access, ChainForm
from abut.ir.derived import tabulated
from abut.ir.dtypes import DType
from abut.ir.move import Move
from abut.ir.operations import Chain, Lookup, MapReduce
from abut.ir.sizes import NeedsNumber, always, is_open
from abut.ir.spec import FLOAT32, TRANSLATION, Array, ceil_divide, round_up
from abut.ir.step import Argument, Method, Step
from abut.ir.target import Target
from abut.ir.view import View
from abut.lang import BOOL, Type, type_of

_SPAN = 4096  # elements of the last axis in one CPU task


@dataclass
class Context:
    device: Target
    packed: PackedWeights  # weights in the kernels' layouts, of all plans
    map_reduce: Callable[[Context, MapReduce], None]  # its lowering, which in turn needs a context
    may_spread_nan: bool = True  # whether an output may feel inputs that it does not depend on
    precision: DType = FLOAT32  # what products by constant weights may round their operands to
    can_spread_nan: bool = False
    alarm: View | None = None  # of the screens so far
    copies: dict[View, View] = field(default_factory=dict)  # dense ones that later steps may use
    method: Method | None = None  # of the product that is being lowered
    steps: list[Step] = field(default_factory=list)

    def move(self, moves: list[Move]) -> None:
        lower = lower_moves if self.device.is_cpu else gpu_moves.lower_moves
        fixed = []
        for move in moves:
            if move.source.is_fixed and move.target.is_fixed:
                fixed.append(move)
            elif 0 not in move.target.shape:
                self.map_reduce(self, _as_map_reduce(move, self.device))
        self.steps += lower(fixed, self.device)

    def contiguous(self, view: View) -> View:
        """`view` if its last axis is dense and no stride is negative, or else a copy of it."""
        if view.is_contiguous_along(-1) and all(stride >= 0 for stride in view.strides):
            return view
        if view.is_constant:
            return self.pack(view, "dense", np.ascontiguousarray)
        copy = View.dense(view.shape, view.dtype)
        self.move([Move(view, copy)])
        return copy

    def dense_along(self, operand: View, axis: int) -> View:
        """A broadcast operand that is read often, such as a mask. Its readers share one copy."""
        if always(operand.strides[axis], 0) or operand.is_contiguous_along(axis):
            return operand
        axes = list(range(len(operand.shape)))
        order = [*axes[:axis], *axes[axis + 1 :], axis]
        extents = zip(operand.shape, operand.strides, strict=True)
        compact = operand._replace(shape=tuple(1 if always(s, 0) else n for n, s in extents))
        if (turned := compact.transpose(order)) not in self.copies:
            self.copies[turned] = self.contiguous(turned)
        return self.copies[turned].transpose([*map(order.index, axes)]).broadcast(operand.shape)

    def pack(self, weights: View, layout: Hashable, arrange: Callable[[Array], Array]) -> View:
        """Constant weights, arranged once for each `layout`."""
        if not weights.buffer.is_lasting:
            return arranged(weights, arrange)
        if (view := self.packed.get((weights, layout))) is None:
            view = self.packed[weights, layout] = arranged(weights, arrange)
        return view

    def spans(self, extent: int) -> tuple[int, int]:
        """The last axis cut for tasks, as (how many parts, elements in each)."""
        lanes = self.device.lanes
        if not self.device.is_cpu:
            return ceil_divide(extent, lanes), lanes
        even = _SPAN if is_open([extent]) else ceil_divide(extent, ceil_divide(extent, _SPAN))
        span = round_up(even, lanes)
        return ceil_divide(extent, span), span


def _as_map_reduce(move: Move, device: Target) -> MapReduce:
    """The moves' own kernels are chosen by their sizes, but a map-reduce serves any."""
    source, target = move.source, move.target
    if source.dtype == target.dtype:
        rank = len(source.shape)
        return MapReduce(source=source.as_words(rank), target=target.as_words(rank))
    if not can_cast(source.dtype, target.dtype, device):
        raise NeedsNumber
    chain = Chain.of(lambda x: x.cast(target.dtype))
    return MapReduce(source=source, target=target, before=chain)


def working_type(dtype: DType) -> Type:
    if dtype == TRANSLATION:
        return TABLE
    return BOOL if dtype.kind == "b" else type_of(dtype)


def access(view: View, pixel_axes: int) -> Access:
    spacing = "same" if always(view.strides[-1], 0) else "strided"
    spacing = "dense" if view.is_contiguous_along(-1) else spacing
    pixels = zip(view.shape[:pixel_axes], view.strides, strict=False)
    is_uniform = all(always(stride, 0) or always(extent, 1) for extent, stride in pixels)
    return Access(working_type(view.dtype), spacing, is_uniform)


def chain_form(
    name: str, chain: Chain, pixel_axes: int = 3, passing: DType = FLOAT32
) -> tuple[ChainForm, dict[str, View]]:
    """A chain's structure and its arguments. The leading `pixel_axes` say which pixel it is."""
    accesses = tuple(access(operand, pixel_axes) for operand in chain.operands)
    arguments = {f"{name}{number}": operand for number, operand in enumerate(chain.operands)}
    result = Access(working_type(chain.dtype(passing)))
    return ChainForm(chain.formula, accesses, working_type(passing), result), arguments


def look_up(lookup: Lookup) -> tuple[Indexing, dict[str, Argument]]:
    """A lookup's structure and its arguments."""
    arguments: dict[str, Argument] = {f"index{n}": view for n, view in enumerate(lookup.indices)}
    if lookup.check is not None:
        arguments |= {"fault": lookup.check.fault, "check": lookup.check.number}
    accesses = tuple(
        Access(working_type(view.dtype), "same", True)
        if always(view.shape[-1], 1)
        else access(view, 0)
        for view in lookup.indices
    )
    return Indexing(accesses, lookup.check is not None), arguments


def traffic(source: View, target: View, after: Chain) -> int:
    return sum(view.distinct_bytes for view in (source, target, *after.operands))


def zeros(nbytes: int) -> View:
    """At least `nbytes` of zeros, for padding to point at. Pages never written take no memory."""
    if is_open([nbytes]):
        return tabulated(_zero_values, (nbytes // 4,), FLOAT32, nbytes)
    return _zeros(max(nbytes, 1 << 20).bit_length())


def _zero_values(nbytes: int) -> Array:
    return zeros(nbytes).values()


@functools.cache
def _zeros(bits: int) -> View:
    return View.over(np.zeros((1 << bits) // 4, FLOAT32))
