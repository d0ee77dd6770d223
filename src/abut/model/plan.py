"""A plan: all that is decided about a stretch once the shapes of its inputs are known."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from abut.backends.interface import Backend, Layout
from abut.compute.context import Context
from abut.compute.limits import check_arena
from abut.compute.lowering import lower
from abut.ir.control import leaves, without
from abut.ir.dtypes import DType
from abut.ir.errors import Error
from abut.ir.network import Value, named
from abut.ir.operations import Copy
from abut.ir.spec import INT32, Array, Shape
from abut.ir.view import View
from abut.model.collector import paused_collector
from abut.operators.application import apply_rules
from abut.operators.limits import check_memory
from abut.operators.scope import Scope, scalar
from abut.passes.arena import arena_bytes, plan_arena
from abut.passes.bands import in_bands
from abut.passes.placement import place
from abut.passes.screens import SCREEN, with_screens
from abut.passes.shuffles import fold_shuffles
from abut.passes.stages import Stretch

EDGE = ""  # the label of the copies that hand results over; no node has an empty name
EDGE_NAME = "(outputs)"  # what reports call them


class Output(NamedTuple):
    """A tensor that a run makes: a C-ordered array, and the transposition that gives the value."""

    value: Value
    shape: Shape
    dtype: DType
    axes: tuple[int, ...] | None


class StretchPlan:
    """Its executable takes the stretch's inputs, then `outputs`, then any fault and any alarm."""

    @paused_collector()
    def __init__(
        self,
        stretch: Stretch,
        inputs: Mapping[Value, View],
        known: Mapping[Value, Array],
        results: Collection[Value],
        backend: Backend,
        elide: bool | Collection[str],
        packed: dict[Hashable, View],
    ) -> None:
        """The `results` of the network come in C order, and other values in their own."""
        self.stretch, self.backend, device = stretch, backend, backend.target
        self.views = {**inputs, **{value: View.over(x.copy()) for value, x in known.items()}}
        given = [view.buffer for view in inputs.values()]
        scope = Scope(set(given), "control flow" in device.features)
        apply_rules(scope, stretch.nodes, self.views)
        self.checked, self.applied = scope.checked, scope.applied
        made = self._hand_over(scope, results)
        outside = [*given, *(view.buffer for view in made)]

        def is_chosen(join: Copy) -> bool:
            return join.label == EDGE or (elide if isinstance(elide, bool) else join.label in elide)

        self.operations = scope.operations
        if elide is True:
            self.operations = fold_shuffles(self.operations, set(outside), packed)
        self.obstacles = place(self.operations, scope.given, is_chosen)
        self._packed, self._edges, self._alarm = packed, (given, made), View.dense((1,), INT32)
        screened = with_screens(self.operations, given, self._alarm)
        self.operations = in_bands(screened, device, outside)
        self._direct: StretchPlan | None = None
        self._link(may_smear=True)

    def direct(self) -> StretchPlan:
        """The same plan with plain convolutions, for the inputs that raise this one's alarm."""
        if self._direct is None:
            plan = copy.copy(self)
            with paused_collector():
                plan._link(may_smear=False)
            self._direct = plan
        return self._direct

    def _link(self, may_smear: bool) -> None:
        context = Context(self.backend.target, self._packed, may_smear)
        program, (given, made) = lower(context, self.operations), self._edges
        is_screened = context.has_smeared and context.alarm is not None
        program = program if is_screened else without(program, SCREEN)
        self.has_alarm = is_screened and context.device.is_cpu  # a GPU's kernels heed it themselves
        written = [view.buffer for view in made + [self._alarm] * self.has_alarm]
        self.steps, self.blocks = leaves(program), plan_arena(program, {*given, *written})
        self.arena_bytes = arena_bytes(self.blocks.values())
        needed = self.arena_bytes + sum(view.nbytes for view in made)
        check_memory(needed, "a run of the model on these shapes")
        offsets = {buffer: block.offset for buffer, block in self.blocks.items()}
        self.executable = self.backend.link(
            program, Layout(offsets, self.arena_bytes, given, written)
        )
        check_arena(self.executable.arena_bytes, context.device)

    def _hand_over(self, scope: Scope, results: Collection[Value]) -> list[View]:
        self.constants: dict[Value, Array] = {}
        self.outputs: list[Output] = []
        made = []
        for value in self.stretch.outputs:
            if (view := self.views[value]).is_constant:
                self.constants[value] = view.values()
                continue
            axes = list(range(len(view.shape)))
            order = axes if value in results else view.order()
            made.append(scope.overwrite(View.dense(view.shape, view.dtype, order), view, True))
            inverse = None if order == axes else tuple(map(order.index, axes))
            self.outputs.append(Output(value, view.transpose(order).shape, view.dtype, inverse))
        if self.checked:
            with scope.block() as first:
                made.append(scope.overwrite(scope.fault, scalar(0, INT32).broadcast((3,))))
            scope.operations[:0] = first
        return made

    def error(self, fault: Array) -> Error:
        """For the bad index that a kernel has reported."""
        number, low, high = fault.tolist()
        node, error = self.checked[number - 1]
        return named(error(high << 32 | low & 0xFFFF_FFFF), node)
