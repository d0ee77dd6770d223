"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Symbol
from abut.ir.spec import Shape
from abut.ir.view import View
from abut.operators.checks import broadcast_shapes
from abut.operators.matrix import multiply
from abut.operators.registry import rule
from abut.operators.scope import Scope

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_Label = str | int  # a letter, or a place in the ellipsis, counted from its end


def _terms(equation: str) -> tuple[list[str], str]:
    """Of the operands, and of the result."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    return operands.split(","), result


def _labels(term: str, unnamed: int) -> list[_Label]:
    """An ellipsis stands for `unnamed` axes."""
    if (parts := _TERM.fullmatch(term)) is None:
        raise ModelError(f"the equation has {term!r}; expected letters and at most one ellipsis")
    return [*parts[1], *range(-unnamed if parts[2] else 0, 0), *parts[3]]


def _labelled(equation: str, shapes: Sequence[Shape]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand's axes, and of the result's."""
    terms, result = _terms(equation)
    ranks = list(map(len, shapes))
    unnamed = [rank - len(_labels(term, 0)) for term, rank in zip(terms, ranks, strict=False)]
    named = list(map(_labels, terms, unnamed))
    if len(terms) != len(shapes) or list(map(len, named)) != ranks:
        raise ShapeError(f"the inputs have shapes {shapes}; expected the axes of {terms}")
    kept, known = _labels(result, max(unnamed)), itertools.chain(*named)
    if len(set(kept).intersection(known)) < len(kept):
        raise ModelError(f"the result is {result!r}; expected distinct labels from {terms}")
    return named, kept


def _aligned(x: View, own: Sequence[_Label], order: Sequence[_Label]) -> View:
    """With an axis for every label. One that `x` has twice goes along a diagonal."""
    shape, strides = [], []
    for label in order:
        axes = [axis for axis, one in enumerate(own) if one == label]
        if len(extents := {x.shape[axis] for axis in axes}) > 1:
            raise ShapeError(f"an input has shape {x.shape}; expected one size for {label!r}")
        shape.append(max(extents, default=1))
        strides.append(sum(x.strides[axis] for axis in axes))
    return x.restride(shape, strides)


@rule("Einsum")
def einsum(scope: Scope, *operands: View, equation: str) -> View:
    """Operands are multiplied from the left. An axis is summed once no later one has it."""
    named, kept = _labelled(equation, [x.shape for x in operands])
    order = list(dict.fromkeys(itertools.chain(kept, *named)))
    views = [_aligned(x, own, order) for x, own in zip(operands, named, strict=True)]
    broadcast_shapes([x.shape for x in views])

    def only_in(parts: Sequence[View], others: Sequence[View]) -> list[int]:
        return [
            axis
            for axis in range(len(kept), len(order))
            if all(x.shape[axis] != 1 for x in parts) and all(x.shape[axis] == 1 for x in others)
        ]

    for number, x in enumerate(views):
        if own := only_in([x], views[:number] + views[number + 1 :]):
            views[number] = scope.reduce("add", x, own)
    result, *later = views
    while later:
        x = later.pop(0)
        if shared := only_in([result, x], later):
            result = _contracted(scope, result, x, shared)
        else:
            result = scope.map(Symbol.__mul__, result, x)
    return result.transpose(range(len(kept)))


def _contracted(scope: Scope, left: View, right: View, shared: list[int]) -> View:
    """The product, summed along `shared`, which stay with extent 1."""
    shape = broadcast_shapes([left.shape, right.shape])
    kept = [axis for axis, extent in enumerate(shape) if extent != 1 and axis not in shared]
    # Columns lie innermost, so they had best be the result's last axis.
    if kept and right.shape[kept[-1]] == 1:
        left, right = right, left
    rows = [axis for axis in kept if right.shape[axis] == 1]
    columns = [axis for axis in kept if left.shape[axis] == 1]
    batch = [axis for axis in kept if axis not in rows + columns]

    def matrices(x: View, *parts: list[int]) -> View:
        sizes = tuple(math.prod(shape[axis] for axis in part) for part in parts)
        return scope.reshape(x.transpose([axis for part in parts for axis in part]), sizes)

    product = multiply(
        scope, matrices(left, batch, rows, shared), matrices(right, batch, shared, columns)
    )
    axes = batch + rows + columns
    whole = product.regroup([shape[axis] for axis in axes])
    ordered = whole.transpose([axes.index(axis) for axis in kept])
    return ordered.with_unit_axes(axis for axis in range(len(shape)) if axis not in kept)
