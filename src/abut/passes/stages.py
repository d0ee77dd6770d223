"""Cuts a network into as few compiled partitions as its host nodes allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from abut.ir.network import Engine, Network, Node, Value
from abut.operators import OPERATORS
from abut.operators.application import SHAPE_READERS

_MOST_CUTS = 16  # cuts around single nodes, since each one plans all later nodes again


@dataclass(eq=False)
class Partition:
    """Nodes that run as one program. Its plan depends on the inputs' shapes and on `known`."""

    nodes: list[Node]
    inputs: list[Value]
    known: list[Value]  # inputs whose values decide shapes
    outputs: list[Value]
    device_index: int = 0  # which of the model's devices runs it
    cuts: int = 0  # how many cuts have been made before it


def stages(network: Network) -> list[Partition | Node]:
    """Partitions and host nodes, in the order in which they run."""
    # Level 2n is partition n; level 2n + 1 holds the host nodes after it.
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

    result: list[Partition | Node] = []
    for level, nodes in sorted(levels.items()):
        result += nodes if level % 2 else [_partition(nodes, leaving)]
    return result


def hand_to_next_device(partition: Partition, name: str | None) -> list[Partition | Node]:
    """Cuts out the named node for the next device, or else hands it the whole partition."""
    names, leaving = [node.name for node in partition.nodes], set(partition.outputs)
    start, stop = 0, len(names)
    if name in names and partition.cuts < _MOST_CUTS:
        start, stop = names.index(name), names.index(name) + 1
    leaving.update(x for node in partition.nodes[stop:] for x in node.reads())
    return _around(
        partition,
        start,
        stop,
        _partition(partition.nodes[start:stop], leaving, partition.device_index + 1),
    )


def hand_to_host(partition: Partition, node: Node) -> list[Partition | Node]:
    """Cuts the partition around a node that the host must run.

    The node is copied, since plans for other shapes may still compile it.
    """
    position = partition.nodes.index(node)
    return _around(partition, position, position + 1, replace(node, engine=Engine.CONTROL))


def _around(
    partition: Partition, start: int, stop: int, middle: Partition | Node
) -> list[Partition | Node]:
    """The partition, with `middle` in place of its nodes from `start` up to `stop`."""
    outputs = set(partition.outputs)
    read_later = {x for node in partition.nodes[start:] for x in node.reads()}
    before = _partition(partition.nodes[:start], outputs | read_later, partition.device_index)
    after = _partition(partition.nodes[stop:], outputs, partition.device_index)
    after.cuts = partition.cuts + isinstance(middle, Partition)
    return [piece for piece in (before, middle, after) if isinstance(piece, Node) or piece.nodes]


def _partition(nodes: list[Node], leaving: set[Value], device_index: int = 0) -> Partition:
    written = dict.fromkeys(x for node in nodes for x in node.writes())
    reads = dict.fromkeys(x for node in nodes for x in node.reads())
    entering, deciding = (
        [x for x in reads if x not in written and x.constant is None],
        _deciding(nodes),
    )
    known = [x for x in entering if x in deciding]
    inputs = [x for x in entering if x not in deciding]
    return Partition(nodes, inputs, known, [x for x in written if x in leaving], device_index)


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
    """The inputs whose values, and not only shapes, are needed to plan the node."""
    if node.engine.is_host or node.formula is not None:
        return []
    if node.function is not None:
        return node.reads()
    known = [value for value in map(node.input, OPERATORS[node.op].known) if value is not None]
    for body in node.bodies:
        deciding, outer = _deciding(body.nodes), node.inputs[len(node.inputs) - len(body.inputs) :]
        known += [x for x, own in zip(outer, body.inputs, strict=True) if x and own in deciding]
    return known
