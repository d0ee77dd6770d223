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
        is_host_level = level % 2 == 1
        if is_host != is_host_level:
            level += 1
        levels[level].append(node)
        made.update(dict.fromkeys(node.writes(), level))
    leaving = set(network.outputs.values())
    for level, nodes in levels.items():
        leaving.update(x for node in nodes for x in node.reads() if made[x] != level)

    result: list[Stretch | Node] = []
    for level, nodes in sorted(levels.items()):
        result += nodes if level % 2 else [_stretch(nodes, leaving)]
    return result


def hand_on(stretch: Stretch, name: str | None) -> list[Stretch]:
    """The stretch in pieces, with the named node for the next device; or else all of it."""
    nodes, names = stretch.nodes, [node.name for node in stretch.nodes]
    start, stop = (names.index(name), names.index(name) + 1) if name in names else (0, len(nodes))
    pieces, leaving = [], set(stretch.outputs)
    for part, step in ((nodes[stop:], 0), (nodes[start:stop], 1), (nodes[:start], 0)):
        if part:
            pieces.append(_stretch(part, leaving, stretch.choice + step))
            leaving.update(pieces[-1].inputs, pieces[-1].known)
    return pieces[::-1]


def _stretch(nodes: list[Node], leaving: set[Value], choice: int = 0) -> Stretch:
    written = dict.fromkeys(x for node in nodes for x in node.writes())
    reads = dict.fromkeys(x for node in nodes for x in node.reads())
    entering = [x for x in reads if x not in written and x.constant is None]
    deciding = {x for node in nodes for x in known_inputs(node)}
    known = [x for x in entering if x.is_static or x in deciding]
    inputs = [x for x in entering if not (x.is_static or x in deciding)]
    return Stretch(nodes, inputs, known, [x for x in written if x in leaving], choice)


def known_inputs(node: Node) -> list[Value]:
    if node.engine is not Engine.KERNEL or node.formula is not None:
        return []
    return [value for value in map(node.input, RULES[node.op].known) if value is not None]
