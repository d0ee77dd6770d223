"""Fuses elementwise nodes with each other, then into the kernels that make or read their values."""

from __future__ import annotations

from collections.abc import Sequence

from abut.ir.formula import Formula, Symbol
from abut.ir.network import Engine, Network, Node, NodeChain, Value
from abut.ir.spec import BYTES, FLOAT32
from abut.operators import OPERATORS

_MOST_MEMBERS = 24  # of one chain; longer ones would only spill registers and compile slowly
_MOST_INPUTS = 8


def fuse(network: Network) -> None:
    _merge_chains(network)
    _attach_epilogues(network)
    _attach_prologues(network)


def _merge_chains(network: Network) -> None:
    """A node joins a chain if nothing outside the chain reads it."""
    readers, small = network.readers(), _pooled_values(network.nodes)
    last_of: dict[Node | None, Node] = {}
    members: dict[Node, list[Node]] = {}
    for node in reversed(network.nodes):
        if not node.is_elementwise:
            continue
        last, *others = {last_of.get(reader) for reader in readers[node.result]}
        if (
            last is None
            or others
            or len(members[last]) >= _MOST_MEMBERS
            or _count_inputs([*members[last], node]) > _MOST_INPUTS
            or _would_widen(node, members[last])
            # It would be worked out again for every pixel that it is broadcast to.
            or (node.result in small) != (last.result in small)
        ):
            last = node
        last_of[node] = last
        members.setdefault(last, []).insert(0, node)
    for last, chain in members.items():
        inputs = _inputs(chain)
        last.formula, last.inputs = _formula(chain, inputs), list(inputs)
    network.nodes = [node for node in network.nodes if last_of.get(node, node) is node]


def _count_inputs(chain: Sequence[Node]) -> int:
    """Requantizing has several constants, but a cut before it would store floats for bytes."""
    free = {x for node in chain if node.op == "Requantize" for x in node.reads() if x.is_static}
    return len(set(_inputs(chain)) - free)


def _would_widen(node: Node, chain: Sequence[Node]) -> bool:
    """Only one kernel can take a chain. Another had better store its bytes than its sums."""
    others = (x for x in _inputs(chain) if not x.is_static and x.rank != 0)
    return node.result.dtype in BYTES and any(x.dtype not in BYTES for x in others)


def _pooled_values(nodes: Sequence[Node]) -> set[Value]:
    """The values that come only from reductions, and so are probably small."""
    pooled: set[Value] = set()
    for node in nodes:
        reduces = node.op in OPERATORS and OPERATORS[node.op].reduces
        if reduces or all(x in pooled or x.is_static for x in node.reads()):
            pooled.update(node.writes())
    return pooled


def _inputs(chain: Sequence[Node]) -> list[Value]:
    """What a chain reads from outside, run-time data first."""
    inner = {node.result for node in chain}
    outer = dict.fromkeys(value for node in chain for value in node.reads() if value not in inner)
    return sorted(outer, key=lambda value: value.is_static)


def _formula(chain: Sequence[Node], inputs: Sequence[Value]) -> Formula:
    def write(*given: Symbol) -> Symbol:
        symbols = dict(zip(inputs, given, strict=True))
        for node in chain:
            assert node.formula is not None
            symbols[node.result] = node.formula(*(symbols[value] for value in node.reads()))
        return symbols[chain[-1].result]

    return Formula.of(write, len(inputs))


def _node_chain(node: Node, passing: Value) -> NodeChain:
    operands = [value for value in node.reads() if value is not passing]
    return NodeChain(_formula([node], [passing, *operands]), tuple(operands))


def _is_float_chain(node: Node) -> bool:
    return node.is_elementwise and all(x.dtype == FLOAT32 for x in (*node.reads(), node.result))


def _takes_prologue(reader: Node, chain: Node) -> bool:
    """An integer product stages any type, and takes a scale that comes from data."""
    operands = [x for x in chain.reads()[1:] if x.constant is None]
    if OPERATORS[reader.op].stages_any_type:
        return chain.data.is_kind("iuf") and all(x.rank == 0 for x in operands)
    return _is_float_chain(chain) and not operands


def _fuses(node: Node, side: str) -> bool:
    is_rule = node.engine is Engine.KERNEL and node.formula is None
    return is_rule and side in OPERATORS[node.op].keywords


def _attach_epilogues(network: Network) -> None:
    """A chain goes to the last of its producers that can take it, which then runs in its place."""
    readers, taken = network.sole_readers(), dict[Node, Node]()
    for node in reversed(network.nodes):
        if _fuses(node, "after") and len(node.outputs) == 1:
            chain = readers.get(node.result)
            if chain is not None and chain not in taken and chain.is_elementwise:
                node.after, node.outputs = _node_chain(chain, node.result), chain.outputs
                taken[chain] = node
    moved = set(taken.values())
    network.nodes = [taken.get(node, node) for node in network.nodes if node not in moved]


def _attach_prologues(network: Network) -> None:
    """A chain of one tensor and constants is done by its one reader, as that loads the tensor."""
    readers = network.sole_readers()
    for node in network.nodes:
        reader = readers.get(node.result) if node.is_elementwise else None
        is_taker = reader and _fuses(reader, "before") and reader.data is node.result
        if reader and is_taker and _takes_prologue(reader, node):
            reader.before, reader.inputs[0] = _node_chain(node, node.data), node.data
    network.prune()
