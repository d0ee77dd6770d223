"""Matrix products, as convolutions without a window: rows are pixels and a batch is groups."""

from __future__ import annotations

import math

from abut.ir.errors import ShapeError
from abut.ir.network import Node
from abut.ir.operations import Chain, Convolution
from abut.ir.view import View
from abut.operators.convolution import record_product
from abut.operators.registry import expect_rank, rule
from abut.operators.scope import NO_CHAIN, Scope, broadcast_shapes, chain, fits, followed_by
from abut.operators.views import with_unit_axes


@rule("Gemm", fuses=("after",))
def gemm(scope: Scope, node: Node, left: View, right: View, addend: View | None = None) -> View:
    expect_rank("input B", right, 2)
    if node.attributes.get("transA") and (rank := len(left.shape)) > 1:
        left = left.transpose([*range(rank - 2), -1, -2])
    right = right.transpose((1, 0)) if node.attributes.get("transB") else right
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    first = NO_CHAIN if alpha == 1 else chain(lambda product: product * alpha)
    if addend is not None and beta != 0:
        first = followed_by(first, chain(lambda x, c: x + (c if beta == 1 else c * beta), addend))
        if not fits(first, shape := (*left.shape[:-1], right.shape[1])):
            raise ShapeError(
                f"input C has shape {addend.shape}; expected one that broadcasts to {shape}"
            )
    return multiply(scope, node, left, right, first)


@rule("MatMul", fuses=("after",))
def multiply(scope: Scope, node: Node, left: View, right: View, first: Chain = NO_CHAIN) -> View:
    a = with_unit_axes(left, [0]) if len(left.shape) == 1 else left
    b = with_unit_axes(right, [1]) if len(right.shape) == 1 else right
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2]:
        raise ShapeError(f"the shapes {left.shape} and {right.shape} cannot be multiplied")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    rows, (depth, columns), count = a.shape[-2], b.shape[-2:], math.prod(batch)
    target = scope.new((*batch, *left.shape[-2:-1], *right.shape[1:][-1:]))
    groups = 1 if math.prod(b.shape[:-2]) == 1 else count

    def arranged(view: View, width: int) -> View:
        whole = scope.reshape(view.broadcast((*batch, rows, width)), (1, count, rows, 1, width))
        return whole if groups == 1 else whole.transpose((0, 3, 2, 1, 4))

    def like_target(view: View) -> View:
        return arranged(view.regroup((*batch, rows, columns)), columns)

    weights = b if groups == 1 else b.broadcast((*batch, depth, columns))
    work = Convolution(
        target=like_target(target),
        source=arranged(a, depth),
        weights=scope.reshape(weights, (groups, 1, 1, depth, columns)),
        after=scope.epilogue(target.shape, first).map(like_target),
    )
    record_product(scope, work)
    return target
