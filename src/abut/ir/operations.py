"""The six kinds of work that every network operator comes down to, on views of known shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from abut.ir.formula import IDENTITY, Formula
from abut.ir.move import Move
from abut.ir.spec import Array
from abut.ir.view import View

Relocation = Callable[[View], View]


class Chain(NamedTuple):
    """Arithmetic on the values that pass into or out of a kernel.

    The formula's first input is the passing value. The operands are the others, each broadcast to
    the shape of the view that the values come from or go to.
    """

    formula: Formula = IDENTITY
    operands: tuple[View, ...] = ()

    def map(self, change: Relocation) -> Chain:
        return Chain(self.formula, tuple(map(change, self.operands))) if self.operands else self


class Window(NamedTuple):
    """How a sliding window moves along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # cells of padding; the target's extent says how far the window travels
    after: int = 0

    @property
    def reach(self) -> int:
        """The cells from its first tap to its last."""
        return (self.size - 1) * self.dilation + 1


@dataclass(eq=False, kw_only=True)
class Operation:
    target: View
    label: str = ""  # the name of the node that it comes from

    def sources(self) -> list[View]:
        raise NotImplementedError

    def relocate(self, change: Relocation) -> None:
        """Replaces every view that is read or written."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class Copy(Operation):
    """Moves that together write all of the target. Placement may delete them if `placeable`."""

    moves: list[Move]
    placeable: bool = False
    axis: int | None = None  # set for a concatenation

    def sources(self) -> list[View]:
        return [move.source for move in self.moves]

    def relocate(self, change: Relocation) -> None:
        self.target = change(self.target)
        self.moves = [
            Move(change(one), change(other), *quants) for one, other, *quants in self.moves
        ]


@dataclass(eq=False, kw_only=True)
class Compute(Operation):
    source: View
    before: Chain = field(default_factory=Chain)
    after: Chain = field(default_factory=Chain)

    def sources(self) -> list[View]:
        return [self.source, *self.before.operands, *self.after.operands]

    def relocate(self, change: Relocation) -> None:
        self.source, self.target = change(self.source), change(self.target)
        self.before, self.after = self.before.map(change), self.after.map(change)


@dataclass(eq=False, kw_only=True)
class Sweep(Compute):
    """Elementwise work, in `before`, reduced along the axes on which the target has extent 1."""

    reduction: str = "add"  # or "multiply", "maximum", "minimum"


@dataclass(eq=False, kw_only=True)
class Convolution(Compute):
    """Also every matrix product. Views are (image, y, x, group, channel)."""

    weights: View  # (group, y, x, input channel, output channel)
    windows: tuple[Window, Window] = (Window(), Window())

    def sources(self) -> list[View]:
        return [*super().sources(), self.weights]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.weights = change(self.weights)


@dataclass(eq=False, kw_only=True)
class Pool(Compute):
    """Views are (image, y, x, channel)."""

    kind: str  # "maximum", "mean", or "padded mean", which counts the padding as cells
    windows: tuple[Window, Window]


@dataclass(eq=False, kw_only=True)
class Resample(Compute):
    """Views are (image, y, x, channel). Between source cells, values are interpolated."""

    positions: tuple[Array, Array]  # for each target y and x, a position inside the source


@dataclass(eq=False, kw_only=True)
class Sample(Compute):
    """Views are (image, y, x, channel). Zeros surround the source, and NaN lies among them."""

    positions: tuple[View, View]  # for each target (image, y, x), a y and an x in the source
    is_linear: bool  # or else the positions are whole numbers

    def sources(self) -> list[View]:
        return [*super().sources(), *self.positions]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.positions = (change(self.positions[0]), change(self.positions[1]))
