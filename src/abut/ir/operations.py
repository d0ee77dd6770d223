"""The kinds of work that every network operator comes down to, on views of known shape and type."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from abut.ir.dtypes import DType
from abut.ir.formula import IDENTITY, Formula, Symbol
from abut.ir.move import Move
from abut.ir.view import Relocation, View


class Chain(NamedTuple):
    """Arithmetic on the values that pass into or out of a kernel.

    The formula's first input is the passing value. The operands are the others, each broadcast to
    the shape of the view that the values come from or go to.
    """

    formula: Formula = IDENTITY
    operands: tuple[View, ...] = ()

    @staticmethod
    def of(function: Callable[..., Symbol], *operands: View) -> Chain:
        """`function` takes the passing value and then the operands."""
        return Chain(Formula.of(function, 1 + len(operands)), operands)

    def map(self, change: Relocation) -> Chain:
        return Chain(self.formula, tuple(map(change, self.operands))) if self.operands else self

    def then(self, other: Chain) -> Chain:
        if IDENTITY in (self.formula, other.formula):
            return other if self.formula == IDENTITY else self
        return Chain(self.formula.then(other.formula), self.operands + other.operands)

    def dtype(self, passing: DType) -> DType:
        """Of the result."""
        return self.formula.dtypes(passing, *[operand.dtype for operand in self.operands])[-1]


NO_CHAIN = Chain()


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


class Check(NamedTuple):
    """Where a kernel reports an index that is out of range. It uses position 0 instead.

    The three int32 of `fault` start as zeros. The first report fills in its `number` plus the place
    of the index in its `Lookup`, and then the low and the high half of the index.
    """

    fault: View
    number: int


class Lookup(NamedTuple):
    """Positions that come from data: for each of a view's last axes, an index for each element.

    A negative index counts from the end. Indices that come without a check are in range.
    """

    indices: tuple[View, ...] = ()
    check: Check | None = None

    def map(self, change: Relocation) -> Lookup:
        return Lookup(tuple(map(change, self.indices)), self.check) if self.indices else self


@dataclass(eq=False, kw_only=True)
class Operation:
    target: View
    label: str = ""  # the name of the node that it comes from

    def sources(self) -> list[View]:
        raise NotImplementedError

    def views(self) -> list[View]:
        return [self.target, *self.sources()]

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

    def views(self) -> list[View]:
        return [*super().views(), *(move.target for move in self.moves)]

    def relocate(self, change: Relocation) -> None:
        self.target = change(self.target)
        self.moves = [Move(change(move.source), change(move.target)) for move in self.moves]


@dataclass(eq=False, kw_only=True)
class Compute(Operation):
    source: View
    before: Chain = field(default_factory=Chain)
    after: Chain = field(default_factory=Chain)
    lookup: Lookup = field(default_factory=Lookup)

    def sources(self) -> list[View]:
        return [self.source, *self.before.operands, *self.after.operands, *self.lookup.indices]

    def relocate(self, change: Relocation) -> None:
        self.source, self.target = change(self.source), change(self.target)
        self.before, self.after = self.before.map(change), self.after.map(change)
        self.lookup = self.lookup.map(change)


@dataclass(eq=False, kw_only=True)
class MapReduce(Compute):
    """Elementwise work, in `before`, reduced along the axes on which the target has extent 1.

    With a lookup it is a gather: the source has one more axis for each index.
    """

    reduction: str = "add"  # or "multiply", "maximum", "minimum"


class EmptyRows(enum.Enum):
    """What attention gives a query that sees no key."""

    NAN = enum.auto()
    ZEROS = enum.auto()
    ZEROS_FOR_NAN = enum.auto()  # and also a query with NaN among its scores


@dataclass(eq=False, kw_only=True)
class Attend(Compute):
    """Of float32. The queries in `source`, and the target, are (image, group, head, query, depth).

    Keys and values are (image, group, key, depth). `before` makes a score of each product of a
    query and a key, with operands that are (image, group, head, query, key).
    """

    keys: View
    values: View
    empty_rows: EmptyRows

    def sources(self) -> list[View]:
        return [*super().sources(), self.keys, self.values]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.keys, self.values = change(self.keys), change(self.values)


@dataclass(eq=False, kw_only=True)
class Screen(Compute):
    """Sets the target, an int32, to 1 if the source has a value that is unlike its neighbours.

    A CPU then ends the run, whose results are void. A GPU convolves directly from there on.
    """


@dataclass(eq=False, kw_only=True)
class Scatter(Compute):
    """Writes the source over parts of a target that has one more axis for each index.

    This is the one operation that changes what another wrote, before anything has read it.
    """

    reduction: str | None  # how an element combines with the one that it meets; as in `MapReduce`


@dataclass(eq=False, kw_only=True)
class Scan(Compute):
    """Running totals along the first axis."""

    reduction: str
    is_exclusive: bool  # a total leaves out its own element


@dataclass(eq=False, kw_only=True)
class Convolution(Compute):
    """Also every matrix product. Views are (image, y, x, group, channel).

    The operands and the sums have the type of the weights.
    """

    weights: View  # (group, y, x, input channel, output channel)
    windows: tuple[Window, Window] = (Window(), Window())
    is_sparse: bool = False  # a hint that much of what `before` gives is zero

    def sources(self) -> list[View]:
        return [*super().sources(), self.weights]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.weights = change(self.weights)


@dataclass(eq=False, kw_only=True)
class IntegerConvolution(Convolution):
    """Of bytes less their zero points, added up in int32. The weights are a constant."""

    zero: View  # a scalar, of the type that `before` gives
    weight_zeros: View  # a constant that broadcasts to (group, output channel)

    def sources(self) -> list[View]:
        return [*super().sources(), self.zero]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.zero = change(self.zero)


@dataclass(eq=False, kw_only=True)
class BlockProduct(Compute):
    """A product of float32 by constant weights of a few bits. Views are (1, 1, row, 1, column)."""

    weights: View  # (block, word, column), of int32 that hold a block's terms from the low bits on
    scales: View  # (block, column)
    zeros: View | None  # likewise; or else each is the middle of the range
    bits: int
    may_round: bool  # each block of the source to bytes


@dataclass(eq=False, kw_only=True)
class Pool(Compute):
    """Of float32, or a maximum of bytes, after `before`. Views are (image, y, x, channel)."""

    kind: str  # "maximum", "mean", or "padded mean", which counts the padding as cells
    windows: tuple[Window, Window]


@dataclass(eq=False, kw_only=True)
class Resample(Compute):
    """Of float32. Views are (image, y, x, channel). Between cells, values are interpolated."""

    # For each target y, and then each x: two source cells, and the weight of the second.
    neighbours: tuple[tuple[View, View], tuple[View, View]]
    is_linear: bool  # or else the first cell is taken


@dataclass(eq=False, kw_only=True)
class Sample(Compute):
    """Of float32. Views are (image, y, x, channel). Zeros surround the source, NaN among them."""

    positions: tuple[View, View]  # for each target (image, y, x), a y and an x in the source
    is_linear: bool  # or else the positions are whole numbers

    def sources(self) -> list[View]:
        return [*super().sources(), *self.positions]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.positions = (change(self.positions[0]), change(self.positions[1]))


@dataclass(eq=False, kw_only=True)
class RegionPool(Compute):
    """Pools samples from each bin of each region. The target is (region, y, x, channel).

    The source is (y, x, channel, image), and the lookup has each region's image.
    """

    regions: View  # (region, 4): the left, the top, the width and the height, in pixels
    samples: int  # along each side of a bin; with 0, one for each pixel that the side spans
    is_maximum: bool  # or else the mean

    def sources(self) -> list[View]:
        return [*super().sources(), self.regions]

    def relocate(self, change: Relocation) -> None:
        super().relocate(change)
        self.regions = change(self.regions)
