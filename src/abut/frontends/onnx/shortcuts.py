"""Nodes that need no operator of their own, since values that exist already stand for them."""

from __future__ import annotations

import numpy as np

from abut.frontends.onnx.assembler import Assembler, is_computable
from abut.ir.network import Node, Value


class Shortcuts:
    def __init__(self) -> None:
        self._sequences: dict[Value, list[Value]] = {}  # those whose parts are known

    def result(self, assembler: Assembler, node: Node) -> Value | None:
        """What the node's one output is, if it needs no work or simpler work than it says."""
        if len(node.writes()) != 1 or node.outputs[0] is None:
            return None
        if "Sequence" in node.op:
            return self._of_sequence(assembler, node)
        if node.op in ("Cast", "CastLike") and all(map(is_computable, (node.data, node.result))):
            return assembler.cast(node.data, node.result.dtype, node.name)
        if node.op == "Dropout" and (node.input(2) is None or _is(node.input(2), 0)):
            return node.data
        # Exporters scale both operands of attention by a root, which is often 1.
        is_unit = node.op in ("Mul", "Div") and _is(node.input(1), 1) and not node.reads()[1].rank
        return node.data if is_unit or node.op == "Identity" else None

    def _of_sequence(self, assembler: Assembler, node: Node) -> Value | None:
        if node.op in ("SequenceConstruct", "SequenceEmpty"):
            self._sequences[node.result] = node.reads()
            return None
        if node.op == "SplitToSequence" and np.ndim(sizes := node.constant(1)) == 1 and len(sizes):
            parts = [Value(node.name, node.data.dtype, node.data.rank) for _ in sizes]
            axis = {"axis": node.attributes.get("axis", 0)}
            assembler.add(Node("Split", node.name, list(node.inputs), list(parts), axis))
            self._sequences[node.result] = parts
            return None
        if (parts := self._sequences.get(node.data, None)) is None:  # type: ignore[assignment]
            return None
        if node.op == "SequenceInsert" and node.input(2) is None:
            self._sequences[node.result] = [*parts, node.reads()[1]]
        elif node.op == "SequenceAt" and (place := node.constant(1)) is not None:
            return (
                parts[place.item()]
                if place.size == 1 and -len(parts) <= place.item() < len(parts)
                else None
            )
        elif node.op == "ConcatFromSequence" and parts:
            op = "Stack" if node.attributes.get("new_axis") else "Concat"
            return assembler.one(
                op, node.name, *parts, like=node.result, axis=node.attributes["axis"]
            )
        return None


def _is(value: Value | None, number: int) -> bool:
    constant = None if value is None else value.constant
    return constant is not None and constant.size == 1 and bool(constant.item() == number)
