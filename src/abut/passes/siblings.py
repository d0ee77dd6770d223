"""Merges convolutions that read the same tensor in the same way, and slices their result.

The tensor is then read once, for a wider product in one step. The slices are only views.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from abut.interop.store import Keep, release
from abut.ir.network import Network, Node, Value
from abut.ir.spec import FLOAT32
from abut.passes.linear import has_constant_weights

_ALIGNMENT = 16  # channels, so that each part starts on a cache line


def merge_siblings(network: Network, keep: Keep = np.asarray) -> None:
    """Comes after fusion, since siblings must end in the same arithmetic too."""
    readers, families = network.readers(), defaultdict[Hashable, list[Node]](list)
    for node in filter(_is_plain, network.nodes):
        # Any other reader may want the result in a place of its own, as a join does.
        if all(reader and reader.op == "Conv" for reader in readers[node.result]):
            families[_family(node)].append(node)
    replacements: dict[Node, list[Node]] = {}
    for family in families.values():
        members = [node for node in family if len(node.constant(1)) % _ALIGNMENT == 0]
        if len(members) > 1:
            replacements |= {node: [] for node in members}
            replacements[members[0]] = _merged(members, keep)
    network.nodes = [new for node in network.nodes for new in replacements.get(node, [node])]


def _is_plain(node: Node) -> bool:
    if node.op != "Conv" or not has_constant_weights(node) or node.before:
        return False
    operands = [x.constant for x in node.after.operands] if node.after else []
    is_uniform = all(x is not None and x.ndim == 0 for x in operands)
    return is_uniform and node.attributes.get("group", 1) == 1


def _family(node: Node) -> Hashable:
    formula, operands = node.after or (None, ())
    numbers = tuple((x.dtype, x.constant.tobytes()) for x in operands)
    geometry = node.constant(1).shape[1:], repr(sorted(node.attributes.items()))
    return node.data, geometry, formula, numbers


def _merged(members: Sequence[Node], keep: Keep) -> list[Node]:
    first, name = members[0], members[0].name
    filters = [node.constant(1) for node in members]
    biases = [
        np.zeros(len(one), FLOAT32) if node.input(2) is None else node.constant(2)
        for node, one in zip(members, filters, strict=True)
    ]
    constants = [Value.of(name, keep(np.concatenate(parts))) for parts in (filters, biases)]
    for one in filters:
        release(one)
    whole = Value(f"{name} merged", first.result.dtype, first.result.rank)
    merged = Node(
        "Conv", name, [first.data, *constants], [whole], first.attributes, after=first.after
    )
    bounds = itertools.pairwise(itertools.accumulate(map(len, filters), initial=0))
    return [merged, *(_part(whole, x, *bound) for x, bound in zip(members, bounds, strict=True))]


def _part(whole: Value, member: Node, start: int, stop: int) -> Node:
    """A Split would be reported as a join, which the model does not have."""
    numbers = (Value.of(member.name, np.array([x], np.int64)) for x in (start, stop, 1))
    return Node("Slice", member.name, [whole, *numbers], [member.result])
