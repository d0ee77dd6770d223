"""Cuts a network into as few compiled stretches as its host nodes allow."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from abut.ir.network import Engine, Network, Node, Value
from abut.operators import RULES
from abut.operators.engines import assign_numpy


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


def hand_on(stretch: Stretch, name: str | None) -> list[Stretch | Node]:
    """The stretch in pieces, with the named node for the next device; or else all of it."""
    names, leaving = [node.name for node in stretch.nodes], set(stretch.outputs)
    start, stop = (names.index(name), names.index(name) + 1) if name in names else (0, len(names))
    leaving.update(x for node in stretch.nodes[stop:] for x in node.reads())
    return _around(
        stretch, start, stop, _stretch(stretch.nodes[start:stop], leaving, stretch.choice + 1)
    )


def hand_to_host(stretch: Stretch, node: Node) -> list[Stretch | Node]:
    """The stretch in pieces, with one node for NumPy. Plans for other shapes keep its kernel."""
    position = stretch.nodes.index(node)
    return _around(stretch, position, position + 1, assign_numpy(replace(node)))


def _around(
    stretch: Stretch, start: int, stop: int, middle: Stretch | Node
) -> list[Stretch | Node]:
    """The stretch, with `middle` in place of its nodes from `start` up to `stop`."""
    outputs = set(stretch.outputs)
    read_later = {x for node in stretch.nodes[start:] for x in node.reads()}
    before = _stretch(stretch.nodes[:start], outputs | read_later, stretch.choice)
    after = _stretch(stretch.nodes[stop:], outputs, stretch.choice)
    return [piece for piece in (before, middle, after) if isinstance(piece, Node) or piece.nodes]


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
