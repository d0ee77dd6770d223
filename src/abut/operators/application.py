"""Applies the operators' rules to a list of nodes, for one set of input shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from abut.ir.derived import Derived
from abut.ir.network import Node, NodeChain, Value, blamed_on
from abut.ir.operations import NO_CHAIN, Chain
from abut.ir.view import View
from abut.operators.checks import fit
from abut.operators.registry import OPERATORS
from abut.operators.scope import Scope

SHAPE_READERS = ("ScanLength", "Shape", "Size")  # they read no element


class NeedsHost(Exception):
    """A node cannot be part of a compiled program, which shows only once shapes are known."""

    node: Node  # the outermost node around the cause; `apply_rules` sets it


def apply_rules(scope: Scope, nodes: Sequence[Node], views: dict[Value, View]) -> None:
    """Records the nodes' operations in `scope`, and adds their outputs to `views`."""
    outer = scope.node
    try:
        for node in nodes:
            for value in node.reads():
                if value.constant is not None:
                    views[value] = value.view
            with blamed_on(node):
                results = apply_rule(scope, node, views)
            views.update(zip(node.writes(), results, strict=True))
    except NeedsHost as need:
        need.node = node
        raise
    finally:
        scope.node = outer


def _is_planned(view: View) -> bool:
    """Whether its values are known while planning, at least once the sizes are fixed."""
    return view.buffer.constant is not None or isinstance(view.buffer, Derived)


def apply_rule(scope: Scope, node: Node, views: Mapping[Value, View]) -> list[View]:
    """Gives a view for each value that the node writes."""
    scope.node, scope.rules_applied = node, scope.rules_applied + 1
    if node.function is not None:
        if not all(_is_planned(views[value]) for value in node.reads()):
            raise NeedsHost
        return list(map(View.over, node.function(*(views[x].values() for x in node.reads()))))
    if node.formula is not None:
        x, *operands = (views[value] for value in node.reads())
        return [scope.apply(Chain(node.formula, tuple(operands)), x)]

    def chain(attachment: NodeChain) -> Chain:
        return Chain(attachment.formula, tuple(views[value] for value in attachment.operands))

    operator = OPERATORS[node.op]
    inputs: list[Any] = [value and views[value] for value in node.inputs]
    keywords = dict(node.attributes)
    if node.bodies:
        keywords["bodies"] = node.bodies
    elif not all(_is_planned(views[x]) for x in filter(None, map(node.input, operator.known))):
        raise NeedsHost
    if node.after is not None:
        keywords["after"] = chain(node.after)
    if node.before is not None:
        before, shape = chain(node.before), inputs[0].shape
        if not fit(before.operands, shape):  # it was fused before shapes were known
            inputs[0], before = scope.apply(before, inputs[0]), NO_CHAIN
        keywords["before"] = before.map(lambda operand: operand.broadcast(shape))
    result = operator.function(scope, *inputs, **keywords)
    results = result if isinstance(result, list) else [result]
    written = [
        # A normalisation's statistics may have a type of their own.
        view
        if not value.is_numeric or view.dtype == value.dtype
        else scope.copy(view, None, value.dtype)
        for value, view in zip(node.outputs, results, strict=False)
        if value is not None
    ]
    scope.applied.append((node, written))
    return written


def folded_node(node: Node) -> Sequence[Any]:
    """The results of a node that reads only constants."""
    if node.function is not None:
        return node.function(*(value.constant for value in node.reads()))
    views = apply_rule(Scope(), node, {value: value.view for value in node.reads()})
    return [view.values() for view in views]
