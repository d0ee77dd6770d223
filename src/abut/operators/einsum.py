"""Einsum of one or two operands, as transposes, sums and a matrix product."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from abut.ir.errors import ModelError, ShapeError
from abut.ir.formula import Formula, Symbol
from abut.ir.network import Node
from abut.ir.spec import Array, Shape
from abut.ir.view import View
from abut.operators.limits import check_shape
from abut.operators.matrix import multiply
from abut.operators.registry import rule
from abut.operators.scope import Scope, broadcast_shapes
from abut.operators.views import with_unit_axes

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_Label = str | int  # a letter, or a place in the ellipsis, counted from its end


def _terms(node: Node) -> tuple[list[str], str]:
    """Of the operands, and of the result."""
    operands, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    return operands.split(","), result


def _has_no_diagonal(node: Node) -> bool:
    letters = [term.replace(".", "") for term in _terms(node)[0]]
    return len(node.inputs) <= 2 and all(len(set(term)) == len(term) for term in letters)


def _labels(term: str, unnamed: int) -> list[_Label]:
    """An ellipsis stands for `unnamed` axes."""
    if (parts := _TERM.fullmatch(term)) is None:
        raise ModelError(f"the equation has {term!r}; expected letters and at most one ellipsis")
    return [*parts[1], *range(-unnamed if parts[2] else 0, 0), *parts[3]]


def _labelled(node: Node, shapes: Sequence[Shape]) -> tuple[list[list[_Label]], list[_Label]]:
    """The labels of each operand's axes, and of the result's."""
    terms, result = _terms(node)
    ranks = list(map(len, shapes))
    unnamed = [rank - len(_labels(term, 0)) for term, rank in zip(terms, ranks, strict=False)]
    named = list(map(_labels, terms, unnamed))
    if len(terms) != len(shapes) or list(map(len, named)) != ranks:
        raise ShapeError(f"the inputs have shapes {shapes}; expected the axes of {terms}")
    kept, known = _labels(result, max(unnamed)), itertools.chain(*named)
    if len(set(kept).intersection(known)) < len(kept):
        raise ModelError(f"the result is {result!r}; expected distinct labels from {terms}")
    return named, kept


def in_numpy(node: Node, *operands: Array) -> Array:
    """For what the rule does not take."""
    named, kept = _labelled(node, shapes := [x.shape for x in operands])
    axes = list(zip(itertools.chain(*named), itertools.chain(*shapes), strict=True))
    check_shape([max(extent for label, extent in axes if label == one) for one in kept], 8)
    return np.asarray(np.einsum(node.attributes["equation"], *operands, optimize=True))


def _aligned(node: Node, operands: Sequence[View]) -> tuple[list[View], int]:
    """Each operand with an axis for every label, the result's first, and how many those are."""
    named, kept = _labelled(node, [x.shape for x in operands])
    order, views = list(dict.fromkeys(itertools.chain(kept, *named))), []
    for x, own in zip(operands, named, strict=True):
        ordered = x.transpose([own.index(label) for label in order if label in own])
        views.append(with_unit_axes(ordered, [n for n, one in enumerate(order) if one not in own]))
    return views, len(kept)


@rule("Einsum", accepts=_has_no_diagonal, limits="one or two operands; no label twice in one")
def einsum(scope: Scope, node: Node, *operands: View) -> View:
    views, rank = _aligned(node, operands)
    shape = broadcast_shapes([x.shape for x in views])
    summed = [axis for axis in range(rank, len(shape)) if shape[axis] != 1]
    shared = [axis for axis in summed if sum(x.shape[axis] != 1 for x in views) == 2]
    for number, x in enumerate(views):
        if own := [axis for axis in summed if x.shape[axis] != 1 and axis not in shared]:
            views[number] = scope.reduce("add", x, own)
    if shared:
        return _contracted(scope, node, views[0], views[1], rank, shared)
    result = scope.apply(Formula.of(Symbol.__mul__, 2), views) if views[1:] else views[0]
    return result.transpose(range(rank))


def _contracted(
    scope: Scope, node: Node, left: View, right: View, rank: int, shared: list[int]
) -> View:
    """The product, summed along `shared`. The first `rank` axes stay."""
    shape = broadcast_shapes([left.shape, right.shape])
    # Columns lie innermost, so they had best be the result's last axis.
    if rank and right.shape[rank - 1] == 1:
        left, right = right, left
    rows = [axis for axis in range(rank) if right.shape[axis] == 1]
    columns = [axis for axis in range(rank) if left.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in range(rank) if axis not in rows + columns]

    def matrices(x: View, *parts: list[int]) -> View:
        sizes = tuple(math.prod(shape[axis] for axis in part) for part in parts)
        return scope.reshape(x.transpose([axis for part in parts for axis in part]), sizes)

    product = multiply(
        scope, node, matrices(left, batch, rows, shared), matrices(right, batch, shared, columns)
    )
    axes = batch + rows + columns
    whole = product.regroup([shape[axis] for axis in axes])
    return whole.transpose([axes.index(axis) for axis in range(rank)])
