"""Turns indices that come from data into offsets, inside a kernel, and reports bad ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from abut.compute.strips import Access, Strip
from abut.lang import I32, INDEX, Builder, Expr, KernelView, select


class Indexing(NamedTuple):
    """The compile-time half of a `Lookup`."""

    accesses: tuple[Access, ...] = ()
    is_checked: bool = False


class Indexer:
    """The arguments `index`0, `index`1 and so on give positions on the last axes of `tensor`.

    Those come after `lane_axis`. A bad index becomes 0, and is kept until `report`.
    """

    def __init__(self, k: Builder, indexing: Indexing, tensor: KernelView, lane_axis: int) -> None:
        self.k, self._indexing, self._tensor, self._lane_axis = k, indexing, tensor, lane_axis

    def start(self, lanes: int) -> None:
        """To be called at the start of each task."""
        self._bad = [
            self.k.variable(0, access.type.vector(1 if access.spacing == "same" else lanes))
            for access in self._indexing.accesses
            if self._indexing.is_checked
        ]

    def offset(self, strip: Strip, position: Sequence[Expr]) -> Expr:
        """The offset in elements. It is a scalar if all lanes have the same one."""
        k, total = self.k, self.k.constant(0, INDEX)
        for number, access in enumerate(self._indexing.accesses):
            indices, axis = k.reads(f"index{number}", access.type), self._lane_axis + 1 + number
            own = Strip(k, strip.start, 1) if access.spacing == "same" else strip
            index = own.load_as(indices.at(*position), access, indices, self._lane_axis)
            if self._indexing.is_checked:
                extent = self._tensor.extent(axis).cast(access.type)
                is_bad = (index >= extent) | (index < -extent)
                # 0 is never bad, since the axis is not empty.
                self._bad[number].value = select(is_bad, index, self._bad[number].value)
                index = select(is_bad, 0, select(index < 0, index + extent, index))
            total += index.cast(INDEX) * self._tensor.stride(axis)
        return total

    def report(self) -> None:
        """To be called at the end of each task."""
        for number, found in enumerate(self._bad):
            index = found.value.fold(lambda one, other: select(one.equals(0), other, one))
            fault = self.k.writes("fault", I32).pointer
            with self.k.when(index.differs(0)), self.k.when(fault[0].equals(0)):
                fault[0] = (self.k.size("check") + number).cast(I32)
                fault[1] = index.cast(I32)
                fault[2] = (index >> min(index.type.bits - 1, 32)).cast(I32)
