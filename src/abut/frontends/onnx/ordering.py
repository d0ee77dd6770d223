"""Checks that a graph's values are each made once, and puts its nodes in an order that can run."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import onnx

from abut.frontends.onnx.schemas import input_names
from abut.ir.errors import ModelError


def named_in_order(
    listed: Sequence[onnx.NodeProto], outputs: Sequence[str], given: ChainMap[str, Any]
) -> list[tuple[str, onnx.NodeProto]]:
    """The nodes that the outputs need, each with a name. A graph may hide an outer value."""
    nodes, makers = list(listed), dict[str, int]()
    names = [one.name or next(iter(one.output), "") or one.op_type or "node" for one in nodes]
    for number, node in enumerate(nodes):
        for value in filter(None, node.output):
            if (
                value in given.maps[0]
                or makers.setdefault(value, number) != number
                or list(node.output).count(value) > 1
            ):
                raise ModelError(
                    f"node {names[number]!r} makes {value!r}, which is made elsewhere too"
                )

    def needs(values: Sequence[str], reader: str) -> list[int]:
        for value in values:
            if value and value not in given and value not in makers:
                raise ModelError(f"{reader} is {value!r}, which nothing makes")
        return [makers[value] for value in values if value in makers]

    sources: dict[int, list[int]] = {}
    waiting = needs(outputs, "an output of the graph")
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
