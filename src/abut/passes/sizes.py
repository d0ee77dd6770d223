"""Applies the operator rules to a list of nodes, for one set of input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from abut.ir.network import Attachment, Engine, Node, Value, blamed_on
from abut.ir.operations import Chain
from abut.ir.spec import FLOAT32
from abut.ir.view import View
from abut.operators import RULES
from abut.operators.scope import NO_CHAIN, Scope, fits


def apply_rules(scope: Scope, nodes: Sequence[Node], views: dict[Value, View]) -> None:
    """Records the nodes' operations in `scope`, and adds their outputs to `views`."""
    for node in nodes:
        with blamed_on(node):
            for value in node.reads():
                if value.constant is not None:
                    views[value] = value.view
            scope.label = node.name
            results = (
                fold(node, views) if node.engine is Engine.SHAPES else _run(scope, node, views)
            )
            views.update(zip(node.writes(), results, strict=True))


def fold(node: Node, views: Mapping[Value, View]) -> list[View]:
    """The outputs of a node that needs no run-time data."""
    if node.function is None:
        return _run(Scope(), node, views)
    return list(map(View.over, node.function(*(views[value].values() for value in node.reads()))))


def _run(scope: Scope, node: Node, views: Mapping[Value, View]) -> list[View]:
    def chain(attachment: Attachment | None) -> Chain:
        if attachment is None:
            return NO_CHAIN
        return Chain(attachment.formula, tuple(views[value] for value in attachment.operands))

    if node.formula is not None:
        return [
            scope.apply(
                node.formula, [views[x] for x in node.reads()], node.result.dtype or FLOAT32
            )
        ]
    inputs = [value and views[value] for value in node.inputs]
    # Arithmetic was fused before shapes were known. If it broadcasts to more, it runs apart.
    x, before, scope.after = views[node.data], chain(node.before), chain(node.after)
    if before.operands and not fits(before, x.shape):
        x, before = scope.apply(before.formula, [x, *before.operands]), NO_CHAIN
    scope.before = before.map(lambda operand: operand.broadcast(x.shape))
    result = RULES[node.op].apply(scope, node, x, *inputs[1:])
    results = result if isinstance(result, list) else [result]
    if scope.after is not NO_CHAIN:
        results[0] = scope.apply(scope.after.formula, [results[0], *scope.after.operands])
    return [view for value, view in zip(node.outputs, results, strict=False) if value is not None]
