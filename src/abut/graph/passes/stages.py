"""Cuts a network into as few compiled stretches as its host nodes allow."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from abut.graph.network import Engine, Network, Node, Value
from abut.graph.operators import RULES


@dataclass(eq=False)
class Stretch:
    """Nodes that run as one program. Its plan depends on the inputs' shapes and on `known`."""

    nodes: list[Node]
    inputs: list[Value]
    known: list[Value]  # inputs whose values decide shapes
    outputs: list[Value]
    choice: int = 0  # which of the model's devices runs it


def stages(network: Network) -> list[Stretch | Node]:
    """Stretches and host nodes, in the order in which they run."""
    # Level 2n is stretch n; level 2n + 1 holds the host nodes after it.
    made: dict[Value, int] = defaultdict(lambda: -1)
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in network.nodes:
        level = max(
            [
                -1,
                *(made[x] for x in node.reads()),
                *(made[x] + 1 for x in known_inputs(node) if not x.is_static),
            ]
        )
        is_host = node.engine in (Engine.NUMPY, Engine.REFERENCE)
        level += level % 2 != is_host
        levels[level].append(node)
        made.update(dict.fromkeys(node.writes(), level))
    leaving = set(network.outputs.values())
    for level, nodes in levels.items():
        leaving.update(x for node in nodes for x in node.reads() if made[x] != level)

    result: list[Stretch | Node] = []
    for level, nodes in sorted(levels.items()):
        if level % 2:
            result += nodes
            continue
        reads = dict.fromkeys(x for node in nodes for x in node.reads())
        entering = [x for x in reads if made[x] != level and x.constant is None]
        deciding = {x for node in nodes for x in known_inputs(node)}
        known = [x for x in entering if x.is_static or x in deciding]
        outputs = [x for node in nodes for x in node.writes() if x in leaving]
        result.append(
            Stretch(
                nodes, [x for x in entering if not (x.is_static or x in deciding)], known, outputs
            )
        )
    return result


def known_inputs(node: Node) -> list[Value]:
    if node.engine is not Engine.KERNEL or node.formula is not None:
        return []
    return [value for value in map(node.input, RULES[node.op].known) if value is not None]
