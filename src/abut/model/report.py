"""What `explain` reports, read from the plans that really run."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from abut.ir.control import Repeat, leaves, walk
from abut.ir.network import Engine, Network, Node, Value
from abut.ir.operations import Attend, BlockProduct, Convolution, Copy, MapReduce
from abut.ir.spec import TRANSLATION
from abut.model import wording
from abut.model.plan import OUTPUT_COPY, OUTPUT_COPY_NAME, PartitionPlan
from abut.passes.arena import live_bytes

JOINS = ("Concat", "Loop", "Split", "Stack")


@dataclass(frozen=True)
class JoinReport:
    name: str
    op: str
    bytes: int
    copied_bytes: int
    reason: str


@dataclass(frozen=True)
class ProductReport:
    """How a convolution or a matrix product runs."""

    name: str
    method: str
    operands: str  # the type that it multiplies
    result: str  # the type that it stores


@dataclass(frozen=True)
class BlockReport:
    """A tensor's place in the arena, from its first step to its last."""

    name: str
    offset: int
    bytes: int
    first_step: int
    last_step: int
    is_join: bool


@dataclass(frozen=True)
class TransferReport:
    """A tensor that is copied between the host and a GPU, in a run on host arrays."""

    name: str
    bytes: int
    source: str
    target: str


@dataclass(frozen=True)
class Report:
    device: str
    joins: list[JoinReport]
    arena_bytes: int
    live_bytes: int  # the most that are alive at once, which no arena can go below
    output_copy_bytes: int  # moved to put the outputs in C order
    fallbacks: list[str]
    numpy_nodes: list[str]
    notes: list[str]
    steps: list[str]
    blocks: list[BlockReport]
    placement: dict[str, str]  # the device of each node, by name
    transfers: list[TransferReport]
    products: list[ProductReport]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        data = self.to_dict()
        return "\n".join([*wording.findings(data), *wording.copies(data)])


def fallbacks(network: Network) -> list[Node]:
    return [node for node in network.all_nodes() if node.engine is Engine.REFERENCE]


def report(
    network: Network,
    plans: Sequence[PartitionPlan],
    device: str,
    notes: Sequence[str],
    staying: Collection[Value] = (),
) -> Report:
    """The values that are `staying` never leave the device."""
    steps: list[str] = []
    blocks: list[BlockReport] = []
    for plan in plans:
        blocks += _blocks(plan, len(steps))
        steps += [step.label or OUTPUT_COPY_NAME for step in plan.steps]
    nodes = network.all_nodes()
    return Report(
        device,
        joins=[join for plan in plans for join in _joins(plan)],
        arena_bytes=max((plan.arena_bytes for plan in plans), default=0),
        live_bytes=max((live_bytes(plan.blocks.values()) for plan in plans), default=0),
        output_copy_bytes=sum(_copied_bytes(plan)[OUTPUT_COPY] for plan in plans),
        fallbacks=[node.name for node in fallbacks(network)],
        numpy_nodes=[node.name for node in nodes if node.engine is Engine.NUMPY],
        notes=list(notes),
        steps=steps,
        blocks=blocks,
        placement=dict.fromkeys((node.name for node in nodes), "cpu")
        | {
            node.name: plan.backend.name
            for plan in plans
            for node in Network([], [], plan.partition.nodes).all_nodes()
        },
        transfers=[transfer for plan in plans for transfer in _transfers(plan, staying)],
        products=[product for plan in plans for product in _products(plan)],
    )


def _products(plan: PartitionPlan) -> list[ProductReport]:
    stored = {
        work.label: work.target.dtype.name
        for work in leaves(plan.operations)
        if isinstance(work, Attend | BlockProduct | Convolution)
    }
    methods = {step.label: step.method for step in plan.steps if step.method}
    return [
        ProductReport(name, method, operand.name, stored[name])
        for name, (method, operand) in methods.items()
    ]


def _transfers(plan: PartitionPlan, staying: Collection[Value]) -> list[TransferReport]:
    partition, device = plan.partition, plan.backend.name
    ways = [(partition.inputs, "cpu", device), ([one.value for one in plan.outputs], device, "cpu")]
    return [
        TransferReport(value.name, plan.views[value].nbytes, source, target)
        for values, source, target in (ways if device != "cpu" else ())
        for value in values
        if value not in staying
    ]


def _copied_bytes(plan: PartitionPlan) -> Counter[str]:
    copied = Counter[str]()
    rounds = {work.label: work.count for work in walk(plan.operations) if isinstance(work, Repeat)}
    for work in leaves(plan.operations):
        if isinstance(work, Copy) and work.placeable:
            # A loop's stack counts every round. A join in its body counts one round.
            copied[work.label] += rounds.get(work.label, 1) * sum(
                x.target.nbytes for x in work.moves
            )
    return copied


def _joins(plan: PartitionPlan) -> list[JoinReport]:
    copied, reasons = _copied_bytes(plan), defaultdict[str, dict[str, None]](dict)
    for obstacle in plan.obstacles:
        reasons[obstacle.label][obstacle.reason] = None
    nodes = Network([], [], plan.partition.nodes).all_nodes()
    join_of = {node.name: node.rescales_for for node in nodes}
    for work in leaves(plan.operations):
        # A part with other readers gets a step that does nothing but bring it to the join's scale.
        reads = [view.dtype for view in work.sources()[1:]] if isinstance(work, MapReduce) else []
        if (label := join_of.get(work.label)) and reads == [TRANSLATION]:
            copied[label] += work.target.nbytes
            reasons[label]["an input is also read in another scale"] = None
    # A precision may have narrowed a result since its rule made it.
    stored = {x.label: x.target.dtype for x in leaves(plan.operations) if isinstance(x, Copy)}
    sizes = Counter[Node]()
    for node, views in plan.applied:
        if node.op in JOINS and node.engine is Engine.KERNEL:
            # Of a Loop, only the stacks are joins.
            joined = views[node.attributes["carried"] : -1] if node.op == "Loop" else views
            if node.op == "Concat" and node.name in stored:
                sizes[node] += views[0].size * stored[node.name].itemsize
            elif joined:
                sizes[node] += sum(view.nbytes for view in joined)
    found = []
    for node, nbytes in sizes.items():
        free = "its parts are views" if node.op == "Split" else "its inputs are written in place"
        if node.op != "Split" and node.name not in copied:
            free = "its readers take its inputs where they lie"
        op = "ConcatFromSequence" if node.op == "Stack" else node.op
        reason = "; ".join(reasons[node.name]) if copied[node.name] else free
        found.append(JoinReport(node.name, op, nbytes, copied[node.name], reason))
    return found


def _blocks(plan: PartitionPlan, steps_before: int) -> list[BlockReport]:
    names = {work.target.buffer: work.label for work in leaves(plan.operations)}
    joined = {
        work.target.buffer
        for work in leaves(plan.operations)
        if isinstance(work, Copy) and work.axis is not None
    }
    return [
        BlockReport(
            names.get(buffer) or plan.steps[min(first, len(plan.steps) - 1)].label,
            offset,
            nbytes,
            steps_before + first,
            steps_before + last,
            buffer in joined,
        )
        for buffer, (offset, nbytes, first, last) in plan.blocks.items()
        if plan.steps
    ]
