"""Checks that a graph's values are each made once, and puts its nodes in an order that can run."""

from __future__ import annotations

import graphlib

import onnx

from abut.frontends.onnx.schemas import input_names
from abut.ir.errors import ModelError, UnsupportedError
from abut.operators.limits import MOST_NODES


def named_in_order(graph: onnx.GraphProto, given: set[str]) -> list[tuple[str, onnx.NodeProto]]:
    """The nodes that the outputs need, each with a name that no other has."""
    if len(graph.node) > MOST_NODES:
        raise UnsupportedError(
            f"the model has {len(graph.node):,} nodes; the limit is {MOST_NODES:,}"
        )
    nodes, names, makers = list(graph.node), _unique_names(graph), dict[str, int]()
    for number, node in enumerate(nodes):
        for value in filter(None, node.output):
            if (
                value in given
                or makers.setdefault(value, number) != number
                or list(node.output).count(value) > 1
            ):
                raise ModelError(
                    f"node {names[number]!r} makes {value!r}, which is made elsewhere too"
                )

    def needs(values: list[str], reader: str) -> list[int]:
        for value in values:
            if value and value not in given and value not in makers:
                raise ModelError(f"{reader} is {value!r}, which nothing makes")
        return [makers[value] for value in values if value in makers]

    sources: dict[int, list[int]] = {}
    waiting = needs([value.name for value in graph.output], "an output of the model")
    while waiting:
        if (number := waiting.pop()) not in sources:
            sources[number] = needs(
                input_names(nodes[number]), f"an input of node {names[number]!r}"
            )
            waiting += sources[number]
    # The file's own order keeps fewer tensors alive than a sorter's, so it stays if it is valid.
    order = sorted(sources)
    if any(source >= number for number in order for source in sources[number]):
        try:
            order = list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"node {names[error.args[1][0]]!r} is part of a cycle") from None
    return [(names[number], nodes[number]) for number in order]


def _unique_names(graph: onnx.GraphProto) -> list[str]:
    names: dict[str, None] = {}
    for number, node in enumerate(graph.node):
        name = node.name or next(iter(node.output), "") or node.op_type or "node"
        while name in names:
            name = f"{name}#{number}"
        names[name] = None
    return list(names)
