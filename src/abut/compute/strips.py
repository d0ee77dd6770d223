"""What the compute kernels share: vector-wide strips of an axis, and fused arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from abut.compute.map.functions import evaluate
from abut.ir.formula import Formula
from abut.lang import F32, I32, Builder, Pointer, Tensor, Type, Value, minimum


class Access(NamedTuple):
    """How an operand is laid out along the axis that the lanes follow."""

    type: Type = F32
    spacing: str = "dense"  # "same" if it is broadcast; "strided" otherwise
    is_uniform: bool = False  # it is the same for every pixel


class Fusion(NamedTuple):
    """The compile-time half of a `Chain`."""

    formula: Formula
    accesses: tuple[Access, ...]


@dataclass(frozen=True)
class Strip:
    """`lanes` elements of an axis from `start`, less those that `mask` turns off."""

    k: Builder
    start: Value
    lanes: int
    mask: Value | None = None

    @staticmethod
    def until(k: Builder, start: Value, stop: Value, lanes: int) -> Strip:
        return Strip(k, start, lanes, k.iota(lanes, I32) < minimum(stop - start, lanes).cast(I32))

    def load(self, row: Pointer) -> Value:
        return row.load(self.start, self.lanes, self.mask)

    def store(self, row: Pointer, value: Value) -> None:
        row.store(self.start, value.cast(row.type), self.mask)

    def load_spaced(self, row: Pointer, spacing: str, stride: Callable[[], Value]) -> Value:
        """Loads any real type as float32. `stride` is asked for only where it matters."""
        if spacing == "same":
            return row[0].cast(F32).splat(self.lanes)
        if spacing == "dense":
            return self.load(row).cast(F32)
        offsets = self.k.iota(self.lanes) * stride()
        return (row + self.start * stride()).gather(offsets, self.mask).cast(F32)


def strips(k: Builder, start: Value, stop: Value, lanes: int, is_ragged: bool) -> Iterator[Strip]:
    """Whole vectors from `start` to `stop`, then, if `is_ragged`, a masked one for what is left."""
    for position in k.range(start, stop - (lanes - 1), lanes):
        yield Strip(k, position, lanes)
    if is_ragged:
        left = (stop - start) & (lanes - 1)
        with k.when(left > 0):
            yield Strip.until(k, stop - left, stop, lanes)


class Fused:
    """A fusion inside a kernel. Its operands are the arguments `name`0, `name`1 and so on."""

    def __init__(self, k: Builder, name: str, fusion: Fusion, lane_axis: int) -> None:
        self.formula, self.lane_axis = fusion.formula, lane_axis
        self.operands = {
            k.reads(f"{name}{number}", access.type): access
            for number, access in enumerate(fusion.accesses)
        }
        self.varying = [tensor for tensor, access in self.operands.items() if not access.is_uniform]

    def on(
        self, strip: Strip, uniform_row: Callable[[Tensor], Pointer] = Tensor.at
    ) -> Callable[[Value, Callable[[Tensor], Pointer]], Value]:
        """Loads the uniform operands once, and gives a function to apply pixel by pixel.

        That function takes the value and a way to find the pixel's row in any other operand.
        """

        def load(tensor: Tensor, row: Pointer) -> Value:
            spacing = self.operands[tensor].spacing
            return strip.load_spaced(row, spacing, lambda: tensor.stride(self.lane_axis))

        uniform = {
            tensor: load(tensor, uniform_row(tensor))
            for tensor, access in self.operands.items()
            if access.is_uniform
        }

        def apply(value: Value, row: Callable[[Tensor], Pointer]) -> Value:
            others = [uniform[t] if t in uniform else load(t, row(t)) for t in self.operands]
            return evaluate(self.formula, [value, *others])

        return apply


def row_at(*position: Value | int) -> Callable[[Tensor], Pointer]:
    return lambda tensor: tensor.at(*position)


class Sliding(NamedTuple):
    """The first fields of a `Window`, as a kernel sees them."""

    size: Value
    stride: Value
    dilation: Value
    before: Value


def windows(k: Builder) -> tuple[Sliding, Sliding]:
    """The arguments `y_window` and `x_window`."""
    down, across = (
        Sliding(*k.sizes(name, len(Sliding._fields))) for name in ("y_window", "x_window")
    )
    return down, across
