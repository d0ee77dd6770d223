"""Moves transposes down past elementwise nodes and joins, until they meet and cancel.

A transpose is only a view, but between a convolution and its activation it would stop their fusion.
"""

from __future__ import annotations

import numpy as np

from abut.ir.network import Engine, Network, Node, Value


def cancel_transposes(network: Network) -> None:
    sources: dict[Value, tuple[Value, list[int]]] = {}  # what each transposed value is made from
    cancelled: dict[Value | None, Value] = {}
    nodes = []
    for node in network.nodes:
        node.inputs = [cancelled.get(value, value) for value in node.inputs]
        nodes.append(node)
        if node.engine is not Engine.KERNEL:
            continue
        if node.op == "Transpose" and _is_permutation(
            axes := node.attributes.get("perm", []), node
        ):
            source, earlier = sources.get(node.data, (node.data, sorted(axes)))
            node.inputs, node.attributes = [source], {"perm": [earlier[axis] for axis in axes]}
            if node.attributes["perm"] == sorted(axes):
                cancelled[node.result] = source
            else:
                sources[node.result] = (source, node.attributes["perm"])
        elif (node.is_elementwise or node.op == "Concat") and (axes := _shared_axes(node, sources)):
            result, inner = node.result, Value(node.result.name, node.result.dtype, len(axes))
            node.inputs = [
                sources[x][0] if x in sources else _undone(x, axes) for x in node.reads()
            ]
            node.outputs = [inner]
            if node.op == "Concat":
                node.attributes = {"axis": axes[node.attributes["axis"]]}
            nodes.append(
                Node("Transpose", f"{node.name} transposed", [inner], [result], {"perm": axes})
            )
            sources[result] = (inner, axes)
    network.nodes = nodes
    network.prune()


def _is_permutation(axes: list[int], node: Node) -> bool:
    return bool(axes) and sorted(axes) == list(range(node.data.rank or 0))


def _shared_axes(node: Node, sources: dict[Value, tuple[Value, list[int]]]) -> list[int]:
    """The permutation that all the node's inputs but the constants have had, if there is one."""
    found = [sources[x][1] if x in sources else [] for x in node.reads() if x.constant is None]
    if not found:
        return []
    rank = len(found[0])
    fits = all((x.rank or 0) <= rank for x in node.reads()) and found.count(found[0]) == len(found)
    if node.op == "Concat":
        fits &= -rank <= node.attributes["axis"] < rank and all(
            x.rank == rank for x in node.reads()
        )
    return found[0] if fits else []


def _undone(value: Value, axes: list[int]) -> Value:
    """A constant, transposed so that a transpose by `axes` would give it back."""
    raised = value.constant.reshape((1,) * (len(axes) - value.constant.ndim) + value.constant.shape)
    return Value.of(value.name, raised.transpose(np.argsort(axes)))
