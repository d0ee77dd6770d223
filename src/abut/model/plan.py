"""A plan: all that is decided about a partition once the shapes of its inputs are known."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from abut.backends.interface import Executable, MemoryMap
from abut.compute.attention.lowering import deepest_head
from abut.compute.limits import check_arena
from abut.compute.lowering import lower, new_context
from abut.ir.control import Block, leaves, walk, without
from abut.ir.derived import Derived
from abut.ir.dtypes import DType
from abut.ir.errors import Error
from abut.ir.network import Value, named
from abut.ir.operations import Copy
from abut.ir.sizes import at_hand
from abut.ir.spec import INT32, Array, Shape
from abut.ir.step import Step
from abut.ir.view import Buffer, View
from abut.model.collector import paused_collector
from abut.model.devices import ModelDevice
from abut.operators.application import apply_rules
from abut.operators.limits import check_memory
from abut.operators.scope import Room, Scope, scalar
from abut.passes.arena import arena_bytes, plan_arena
from abut.passes.bands import in_bands
from abut.passes.heads import write_heads_in_place
from abut.passes.narrowing import narrow
from abut.passes.placement import place
from abut.passes.screens import SCREEN, with_screens
from abut.passes.shuffles import fold_shuffles
from abut.passes.sparsity import mark_sparse
from abut.passes.stages import Partition

OUTPUT_COPY = ""  # the label of the copies into outputs; no node has an empty name
OUTPUT_COPY_NAME = "(outputs)"  # what reports call them


class Output(NamedTuple):
    """A tensor that a run makes: a C-ordered array, and the transposition that gives the value."""

    value: Value
    shape: Shape
    dtype: DType
    axes: tuple[int, ...] | None
    extended: Value | None = None  # the input whose spare room holds it, if one does


class BoundPlan(NamedTuple):
    """A plan together with one set of shapes, which can run.

    Its executable takes the partition's inputs, `tables` and `outputs`. Then come the fault words,
    if the plan checks indices, and the alarm, if it has one.
    """

    plan: PartitionPlan
    executable: Executable
    tables: list[Array]
    outputs: list[Output]
    extents: list[int]  # the bound of each index in `plan.checked`

    def error(self, fault: Array) -> Error:
        """The error for the bad index that a kernel has reported."""
        number, low, high = fault.tolist()
        node, error, _ = self.plan.checked[number - 1]
        return named(error(high << 32 | low & 0xFFFF_FFFF, self.extents[number - 1]), node)


class PartitionPlan:
    """A partition's operations, steps and arena. If sizes are open, `OpenPlan` binds them."""

    @paused_collector()
    def __init__(
        self,
        partition: Partition,
        views: Mapping[Value, View],
        results: Collection[Value],
        device: ModelDevice,
        elide: bool | Collection[str],
        may_spread_nan: bool,
        rooms: Mapping[Value, Room],
    ) -> None:
        """The `results` of the network come in C order, and other values in their own."""
        self.partition, self.backend, self.views = partition, device.backend, dict(views)
        target, given = device.backend.target, [views[value].buffer for value in partition.inputs]
        scope = Scope(set(given), "control flow" in target.features, deepest_head(target))
        scope.rooms = {views[value]: room for value, room in rooms.items()}
        self.rooms = {room.storage.buffer: value for value, room in rooms.items()}
        apply_rules(scope, partition.nodes, self.views)
        self.filled = [value for value in rooms if views[value] not in scope.rooms]
        self.checked, self.applied = scope.checked, scope.applied
        made = [view.buffer for view in self._hand_over(scope, results)]

        def is_chosen(join: Copy) -> bool:
            return join.label == OUTPUT_COPY or (
                elide if isinstance(elide, bool) else join.label in elide
            )

        self.operations, alarm = scope.operations, View.dense((1,), INT32)
        if elide is True:
            self.operations = fold_shuffles(self.operations, {*given, *made}, device.packed)
        self.obstacles = place(self.operations, scope.given, is_chosen)
        write_heads_in_place(self.operations, is_chosen, {*given, *made})
        self.operations = with_screens(self.operations, given, alarm)
        mark_sparse(self.operations)
        narrow(self.operations, device.precision, target, [*given, *made])
        self.operations = in_bands(self.operations, target, [*given, *made])
        context = new_context(target, device.packed, may_spread_nan, device.precision)
        program = lower(context, self.operations)
        is_screened = context.can_spread_nan and context.alarm is not None
        self.has_alarm = is_screened and target.is_cpu  # a GPU's kernels heed it themselves
        program = program if is_screened else without(program, SCREEN)
        self._link(program, given, made + [alarm.buffer] * self.has_alarm)

    def _link(self, program: Block[Step], given: list[Buffer], made: list[Buffer]) -> None:
        used = {view.buffer: None for item in walk(program) for view in item.views()}
        self.tables = [buffer for buffer in used if isinstance(buffer, Derived)]
        given = [*given, *self.tables]
        self.steps, self.blocks = leaves(program), plan_arena(program, {*given, *made})
        self.arena_bytes = arena_bytes(self.blocks.values())
        self.needed_bytes = self.arena_bytes + sum(one.nbytes for one in (*made, *self.tables))
        check_run(at_hand(self.needed_bytes))
        offsets = {buffer: block.offset for buffer, block in self.blocks.items()}
        layout = MemoryMap(offsets, self.arena_bytes, given, made, self.rooms.keys())
        self.executable = self.backend.link(program, layout)
        check_arena(self.executable.arena_bytes, self.backend.target)

    def bind(self) -> BoundPlan:
        """Only for a plan that has no open size."""
        return BoundPlan(
            self, self.executable, [], self.outputs, [one.extent for one in self.checked]
        )

    def _hand_over(self, scope: Scope, results: Collection[Value]) -> list[View]:
        """Records the copies into the outputs, and gives the views that a run must supply."""
        self.constants: dict[Value, Array] = {}
        self.outputs: list[Output] = []
        made = []
        for value in self.partition.outputs:
            if (view := self.views[value]).is_constant:
                self.constants[value] = view.values()
                continue
            if view in scope.rooms:
                self.outputs.append(
                    Output(value, view.shape, view.dtype, None, self.rooms[view.buffer])
                )
                continue
            axes = list(range(len(view.shape)))
            order = axes if value in results else view.order()
            made.append(scope.overwrite(View.dense(view.shape, view.dtype, order), view, True))
            inverse = None if order == axes else tuple(map(order.index, axes))
            self.outputs.append(Output(value, view.transpose(order).shape, view.dtype, inverse))
        self.made = [one.value for one in self.outputs if one.extended is None]
        if self.checked:
            with scope.block() as first:
                made.append(scope.overwrite(scope.fault, scalar(0, INT32).broadcast((3,))))
            scope.operations[:0] = first
        return made


def check_run(nbytes: int) -> None:
    check_memory(nbytes, "a run of the model on these shapes")
