"""Attention as vision transformers have it: two matrix products around a softmax."""

from __future__ import annotations

from dataclasses import replace

from abut.ir.errors import ShapeError
from abut.ir.network import Node
from abut.ir.spec import FLOAT32
from abut.ir.view import View
from abut.operators.matrix import multiply
from abut.operators.normalisation import softmax
from abut.operators.registry import rule
from abut.operators.scope import Scope, chain


def _is_plain(node: Node) -> bool:
    options = {name for name, value in node.attributes.items() if value} - {"scale"}
    inputs = [(x.rank, x.dtype) for x in node.reads()]
    is_windowed = any("window" in name for name in node.attributes)  # even one of size 0
    return inputs == [(4, FLOAT32)] * 3 and len(node.writes()) == 1 and not (options or is_windowed)


@rule(
    "Attention",
    accepts=_is_plain,
    limits="Q, K and V of rank 4; no mask, cache or option but scale",
)
def attention(
    scope: Scope, node: Node, queries: View, keys: View, values: View, *absent: None
) -> View:
    (images, heads, length, depth), shared = queries.shape, keys.shape[1]
    if (
        keys.shape[:3] != values.shape[:3]
        or keys.shape[::3] != (images, depth)
        or not shared
        or heads % shared
    ):
        raise ShapeError(
            f"Q, K and V have shapes {queries.shape}, {keys.shape} and {values.shape}; expected "
            "one batch, K as wide as Q and as long as V, and heads that share those of K evenly"
        )
    scale = node.attributes.get("scale", max(depth, 1) ** -0.5)
    rows = scope.reshape(queries, (images, shared, heads // shared * length, depth))
    scores = multiply(scope, node, rows, keys.transpose((0, 1, 3, 2)), chain(lambda x: x * scale))
    shares = softmax(scope, replace(node, op="Softmax", attributes={}), scores)
    return multiply(scope, node, shares, values).regroup((images, heads, length, values.shape[3]))
