"""Cuts a network into as few compiled stretches as its host nodes allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from abut.ir.network import Engine, Network, Node, Value
from abut.operators import OPERATORS
from abut.operators.application import SHAPE_READERS

_MOST_CUTS = 16  # around single nodes for another device. Each costs a plan of all that follows


@dataclass(eq=False)
class Stretch:
    """Nodes that run as one program. Its plan depends on the inputs' shapes and on `known`."""

    nodes: list[Node]
    inputs: list[Value]
    known: list[Value]  # inputs whose values decide shapes
    outputs: list[Value]
    choice: int = 0  # which of the model's devices runs it
    cuts: int = 0  # that have been made before it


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
        if node.engine.is_host != (level % 2 == 1):
            level += 1
        levels[level].append(node)
        made.update(dict.fromkeys(node.writes(), level))
    leaving = set(network.outputs)
    for level, nodes in levels.items():
        leaving.update(x for node in nodes for x in node.reads() if made[x] != level)

    result: list[Stretch | Node] = []
    for level, nodes in sorted(levels.items()):
        result += nodes if level % 2 else [_stretch(nodes, leaving)]
    return result


def hand_on(stretch: Stretch, name: str | None) -> list[Stretch | Node]:
    """The stretch in pieces, with the named node for the next device; or else all of it."""
    names, leaving = [node.name for node in stretch.nodes], set(stretch.outputs)
    start, stop = 0, len(names)
    if name in names and stretch.cuts < _MOST_CUTS:
        start, stop = names.index(name), names.index(name) + 1
    leaving.update(x for node in stretch.nodes[stop:] for x in node.reads())
    return _around(
        stretch, start, stop, _stretch(stretch.nodes[start:stop], leaving, stretch.choice + 1)
    )


def hand_to_host(stretch: Stretch, node: Node) -> list[Stretch | Node]:
    """The stretch in pieces around an If or a Loop. Plans for other shapes may still hold it."""
    position = stretch.nodes.index(node)
    return _around(stretch, position, position + 1, replace(node, engine=Engine.CONTROL))


def _around(
    stretch: Stretch, start: int, stop: int, middle: Stretch | Node
) -> list[Stretch | Node]:
    """The stretch, with `middle` in place of its nodes from `start` up to `stop`."""
    outputs = set(stretch.outputs)
    read_later = {x for node in stretch.nodes[start:] for x in node.reads()}
    before = _stretch(stretch.nodes[:start], outputs | read_later, stretch.choice)
    after = _stretch(stretch.nodes[stop:], outputs, stretch.choice)
    after.cuts = stretch.cuts + isinstance(middle, Stretch)
    return [piece for piece in (before, middle, after) if isinstance(piece, Node) or piece.nodes]


def _stretch(nodes: list[Node], leaving: set[Value], choice: int = 0) -> Stretch:
    written = dict.fromkeys(x for node in nodes for x in node.writes())
    reads = dict.fromkeys(x for node in nodes for x in node.reads())
    entering, deciding = (
        [x for x in reads if x not in written and x.constant is None],
        _deciding(nodes),
    )
    known = [x for x in entering if x in deciding]
    inputs = [x for x in entering if x not in deciding]
    return Stretch(nodes, inputs, known, [x for x in written if x in leaving], choice)


def _deciding(nodes: Sequence[Node]) -> set[Value]:
    """The values that a plan of the nodes has to know, and those that they are folded from."""
    found: set[Value] = set()
    for node in reversed(nodes):
        found.update(known_inputs(node))
        is_folded = node.engine is Engine.SHAPES and node.op not in SHAPE_READERS
        if is_folded and not found.isdisjoint(node.writes()):
            found.update(node.reads())
    return found


def known_inputs(node: Node) -> list[Value]:
    if node.engine.is_host or node.formula is not None:
        return []
    if node.function is not None:
        return node.reads()
    known = [value for value in map(node.input, OPERATORS[node.op].known) if value is not None]
    for body in node.bodies:
        deciding, outer = _deciding(body.nodes), node.inputs[len(node.inputs) - len(body.inputs) :]
        known += [x for x, own in zip(outer, body.inputs, strict=True) if x and own in deciding]
    return known
