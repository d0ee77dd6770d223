"""What the compute kernels share: vector-wide strips of an axis, and fused arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from abut.compute.map.functions import evaluate
from abut.ir.formula import Formula
from abut.lang import BOOL, F32, I32, U8, Builder, Expr, KernelView, Pointer, Type, minimum

TABLE = Type("table", 256 * 8)  # an operand that stays in memory, so its value is its address


class Access(NamedTuple):
    """An operand's type, and how it is laid out along the axis that the lanes follow."""

    type: Type = F32
    spacing: str = "dense"  # "same" if it is broadcast; "strided" otherwise
    is_uniform: bool = False  # it is the same for every pixel

    @property
    def stored(self) -> Type:
        return U8 if self.type in (BOOL, TABLE) else self.type


class ChainForm(NamedTuple):
    """The compile-time half of a `Chain`."""

    formula: Formula
    accesses: tuple[Access, ...]
    passing: Type  # of the values that enter it
    result: Access


@dataclass(frozen=True)
class Strip:
    """`lanes` elements of an axis from `start`, less those that `mask` turns off."""

    k: Builder
    start: Expr
    lanes: int
    mask: Expr | None = None

    @staticmethod
    def until(k: Builder, start: Expr, stop: Expr, lanes: int) -> Strip:
        return Strip(k, start, lanes, k.iota(lanes, I32) < minimum(stop - start, lanes).cast(I32))

    @staticmethod
    def masked_if(is_ragged: bool, k: Builder, start: Expr, stop: Expr, lanes: int) -> Strip:
        return Strip.until(k, start, stop, lanes) if is_ragged else Strip(k, start, lanes)

    def load(self, row: Pointer) -> Expr:
        return row.load(self.start, self.lanes, self.mask)

    def store(self, row: Pointer, value: Expr) -> None:
        row.store(self.start, value.cast(row.type), self.mask)

    def load_as(
        self,
        row: Pointer,
        access: Access,
        tensor: KernelView,
        axis: int,
        offset: Expr | None = None,
    ) -> Expr:
        """From a row along `axis` of `tensor`. `offset` moves all lanes on, or each by its own."""
        if offset is not None and offset.type.lanes == 1:
            row, offset = row + offset, None
        if offset is None and access.spacing == "same":
            value = row[0].splat(self.lanes)
        elif offset is None and access.spacing == "dense":
            value = self.load(row)
        else:
            offsets = self.k.iota(self.lanes) * tensor.stride(axis)
            offsets = offsets if offset is None else offsets + offset
            value = (row + self.start * tensor.stride(axis)).gather(offsets, self.mask)
        return value.differs(0) if access.type == BOOL else value


def strips(k: Builder, start: Expr, stop: Expr, lanes: int, is_ragged: bool) -> Iterator[Strip]:
    """Whole vectors from `start` to `stop`, then, if `is_ragged`, a masked one for what is left."""
    for position in k.range(start, stop - (lanes - 1), lanes):
        yield Strip(k, position, lanes)
    if is_ragged:
        left = (stop - start) & (lanes - 1)
        with k.when(left > 0):
            yield Strip.until(k, stop - left, stop, lanes)


def nested(k: Builder, tensor: KernelView, position: list[Expr], stop: int) -> Iterator[list[Expr]]:
    """Loops over a tensor's axes, from those after `position` up to `stop`."""
    if len(position) == stop:
        yield position
        return
    for index in k.range(tensor.extent(len(position))):
        yield from nested(k, tensor, [*position, index], stop)


class KernelChain:
    """A fusion inside a kernel. Its operands are the arguments `name`0, `name`1 and so on."""

    def __init__(self, k: Builder, name: str, fusion: ChainForm, lane_axis: int) -> None:
        self.formula, self.lane_axis = fusion.formula, lane_axis
        self.operands = {
            k.reads(f"{name}{number}", access.stored): access
            for number, access in enumerate(fusion.accesses)
        }
        self.varying = [tensor for tensor, access in self.operands.items() if not access.is_uniform]

    def on(
        self, strip: Strip, uniform_row: Callable[[KernelView], Pointer] = KernelView.at
    ) -> Callable[[Expr, Callable[[KernelView], Pointer]], Expr]:
        """Loads the uniform operands once, and gives a function to apply pixel by pixel.

        That function takes the value and a way to find the pixel's row in any other operand.
        """

        def load(tensor: KernelView, row: Pointer) -> Any:
            if self.operands[tensor].type == TABLE:
                return tensor.pointer
            return strip.load_as(row, self.operands[tensor], tensor, self.lane_axis)

        uniform = {
            tensor: load(tensor, uniform_row(tensor))
            for tensor, access in self.operands.items()
            if access.is_uniform
        }

        def apply(value: Expr, row: Callable[[KernelView], Pointer]) -> Expr:
            others = [uniform[t] if t in uniform else load(t, row(t)) for t in self.operands]
            return evaluate(self.formula, [value, *others])

        return apply


def row_at(*position: Expr | int) -> Callable[[KernelView], Pointer]:
    return lambda tensor: tensor.at(*position)


class Sliding(NamedTuple):
    """The first fields of a `Window`, as a kernel sees them."""

    size: Expr
    stride: Expr
    dilation: Expr
    before: Expr


def windows(k: Builder) -> tuple[Sliding, Sliding]:
    """The arguments `y_window` and `x_window`."""
    down, across = (
        Sliding(*k.sizes(name, len(Sliding._fields))) for name in ("y_window", "x_window")
    )
    return down, across
