"""Matrix products, as convolutions without a window: rows are pixels and a batch is groups."""

from __future__ import annotations

import math

import numpy as np

from abut.ir.errors import ShapeError
from abut.ir.formula import Symbol
from abut.ir.operations import NO_CHAIN, Chain, Convolution
from abut.ir.sizes import always
from abut.ir.spec import FLOAT64
from abut.ir.view import View
from abut.operators.checks import broadcast_shapes, expect_rank, fit
from abut.operators.convolution import record_product
from abut.operators.registry import rule
from abut.operators.scope import Scope


@rule("Gemm")
def gemm(
    scope: Scope,
    left: View,
    right: View,
    addend: View | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    after: Chain = NO_CHAIN,
) -> View:
    expect_rank("input B", right, 2)
    if transA and (rank := len(left.shape)) > 1:
        left = left.transpose([*range(rank - 2), -1, -2])
    right = right.transpose((1, 0)) if transB else right

    def scaled(x: Symbol, factor: float) -> Symbol:
        if factor == 1:
            return x
        return x * factor if left.dtype.kind == "f" else (x.cast(FLOAT64) * factor).cast(left.dtype)

    first = Chain.of(lambda product: scaled(product, alpha))
    if addend is not None and beta != 0:
        first = first.then(Chain.of(lambda x, c: x + scaled(c, beta), addend))
        if not fit([addend], shape := (*left.shape[:-1], right.shape[1])):
            raise ShapeError(
                f"input C has shape {addend.shape}; expected one that broadcasts to {shape}"
            )
    return multiply(scope, left, right, first, after=after)


@rule("MatMul")
def multiply(
    scope: Scope, left: View, right: View, first: Chain = NO_CHAIN, *, after: Chain = NO_CHAIN
) -> View:
    """The operands of `first` must not enlarge the product."""
    a = left.with_unit_axes([0]) if len(left.shape) == 1 else left
    b = right.with_unit_axes([1]) if len(right.shape) == 1 else right
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"the shapes {left.shape} and {right.shape} cannot be multiplied")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    rows, (depth, columns), count = a.shape[-2], b.shape[-2:], math.prod(batch)
    shape = (*batch, *left.shape[-2:-1], *right.shape[1:][-1:])
    target, epilogue, rest = scope.output(shape, None, left.dtype, first, after)
    if left.is_constant and right.is_constant:
        with np.errstate(all="ignore"):
            product = View.over(np.asarray(left.values() @ right.values()))
        return scope.apply(first.then(after), product)
    is_shared = always(math.prod(b.shape[:-2]), 1)
    groups = 1 if is_shared else count

    def arranged(view: View, width: int) -> View:
        whole = scope.reshape(view.broadcast((*batch, rows, width)), (1, count, rows, 1, width))
        return whole if is_shared else whole.transpose((0, 3, 2, 1, 4))

    def like_target(view: View) -> View:
        return arranged(view.regroup((*batch, rows, columns)), columns)

    weights = b if is_shared else b.broadcast((*batch, depth, columns))
    work = Convolution(
        target=like_target(target),
        source=arranged(a, depth),
        weights=scope.reshape(weights, (groups, 1, 1, depth, columns)),
        after=epilogue.map(like_target),
    )
    record_product(scope, work)
    return scope.apply(rest, target)
