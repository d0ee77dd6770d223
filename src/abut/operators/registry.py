"""The tables of operators that have kernels, and what their rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol
from abut.ir.joining import normalize_axis
from abut.ir.network import Node
from abut.ir.spec import FLOAT32, Shape
from abut.ir.view import View

_Rule = TypeVar("_Rule", bound=Callable[..., View | list[View]])


@dataclass(frozen=True)
class Rule:
    """`apply(scope, node, *input views)` checks shapes, records work and gives the outputs."""

    apply: Callable[..., View | list[View]]
    known: tuple[int, ...]  # inputs whose values a plan is made for
    any_type: bool  # or else its first input must be float32, and its result too, or positions
    fuses: tuple[str, ...]  # "before", "after": where it can take arithmetic on
    accepts: Callable[[Node], bool]
    limits: str  # what `accepts` asks, for the manual

    def serves(self, node: Node) -> bool:
        is_float = node.data.dtype == FLOAT32 and (
            node.result.dtype == FLOAT32 or node.result.is_kind("i")
        )
        return (self.any_type or is_float) and self.accepts(node)


RULES: dict[str, Rule] = {}
# Elementwise operators on float32: each takes the node and a symbol for each input.
FORMULAS: dict[str, Callable[..., Symbol]] = {}


def rule(
    *ops: str,
    known: tuple[int, ...] = (),
    any_type: bool = False,
    fuses: tuple[str, ...] = (),
    accepts: Callable[[Node], bool] = lambda node: True,
    limits: str = "",
) -> Callable[[_Rule], _Rule]:
    def register(apply: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, Rule(apply, known, any_type, fuses, accepts, limits)))
        return apply

    return register


def integers(view: View) -> list[int]:
    return [int(value) for value in view.values().ravel().tolist()]


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [normalize_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {list(axes)} name one axis twice")
    return found


def expect_shape(what: str, view: View, shape: Shape) -> None:
    if view.shape != shape:
        raise ShapeError(f"{what} has shape {view.shape}; expected {shape}")


def expect_rank(what: str, view: View, *ranks: int) -> None:
    if len(view.shape) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ShapeError(f"{what} has shape {view.shape}; expected rank {expected}")


def single(what: str, view: View) -> View:
    """A tensor of one element, as a scalar."""
    if view.size != 1:
        raise ShapeError(f"{what} has shape {view.shape}; expected one element")
    return view.restride((), ())


def along(what: str, vector: View, axis: int, shape: Shape) -> View:
    """A value for each position on `axis`, made to broadcast against `shape`."""
    axis = normalize_axis(axis, len(shape))
    expect_shape(what, vector, (shape[axis],))
    trailing = len(shape) - axis - 1
    return vector.restride(vector.shape + (1,) * trailing, vector.strides + (0,) * trailing)


def cut(view: View, axis: int, span: range) -> View:
    """The positions in `span` along one axis."""
    shape, strides = list(view.shape), list(view.strides)
    offset = view.offset + (span.start * strides[axis] if span else 0)
    shape[axis], strides[axis] = len(span), strides[axis] * (span.step if len(span) > 1 else 1)
    return View(view.buffer, offset, tuple(shape), tuple(strides), view.dtype)
