"""A plan: all that is decided about a stretch once the shapes of its inputs are known."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Mapping

from abut.backends.interface import Backend, Place, Program
from abut.compute.limits import check_arena
from abut.compute.lowering import lower
from abut.ir.move import Move
from abut.ir.network import Value
from abut.ir.operations import Copy
from abut.ir.spec import Array, Spec, round_up
from abut.ir.view import ALIGNMENT, View
from abut.model.collector import paused_collector
from abut.operators.limits import check_memory
from abut.operators.scope import Scope
from abut.passes.arena import arena_bytes, plan_arena
from abut.passes.bands import in_bands
from abut.passes.placement import place
from abut.passes.shuffles import fold_shuffles
from abut.passes.sizes import apply_rules
from abut.passes.stages import Stretch

EDGE = ""  # the label of the copies that put results in C order; no node has an empty name
EDGE_NAME = "(outputs)"  # what reports call them


class StretchPlan:
    """Its program takes the arena, then the stretch's inputs, then its outputs.

    On a GPU those lie at `edges` in the arena instead, so that every run binds the same memory.
    """

    @paused_collector()
    def __init__(
        self,
        stretch: Stretch,
        inputs: Mapping[Value, Spec],
        known: Mapping[Value, Array],
        backend: Backend,
        elide: bool | Collection[str],
        packed: dict[Hashable, View],
    ) -> None:
        self.stretch, self.backend = stretch, backend
        self.views = {value: View.dense(spec.shape, spec.dtype) for value, spec in inputs.items()}
        given = [view.buffer for view in self.views.values()]
        self.views.update({value: View.over(array.copy()) for value, array in known.items()})
        scope = Scope(set(given))
        apply_rules(scope, stretch.nodes, self.views)

        results = [self.views[value] for value in stretch.outputs]
        outputs = [View.dense(view.shape, view.dtype) for view in results]
        self.outputs = [Spec(view.shape, view.dtype) for view in outputs]
        scope.label = EDGE
        for result, output in zip(results, outputs, strict=True):
            scope.record(Copy(target=output, moves=[Move(result, output)], placeable=True))
        self._outside = {
            buffer: Place(slot)
            for slot, buffer in enumerate([*given, *(v.buffer for v in outputs)], 1)
        }

        def is_chosen(join: Copy) -> bool:
            return join.label == EDGE or (elide if isinstance(elide, bool) else join.label in elide)

        self.operations = scope.operations
        if elide is True:
            self.operations = fold_shuffles(self.operations, self._outside, packed)
        self.obstacles = place(self.operations, scope.given, is_chosen)
        if backend.target.is_cpu:
            self.operations = in_bands(self.operations, backend.target, list(self._outside))
        self.steps = lower(self.operations, backend.target, packed)
        self.blocks = plan_arena(self.steps, self._outside)
        self.arena_bytes = arena_bytes(self.blocks.values())
        needed = self.arena_bytes + sum(spec.nbytes for spec in self.outputs)
        check_memory(needed, "a run of the model on these shapes")
        self.memory_bytes, self.edges = self.arena_bytes, list[int]()
        if not backend.target.is_cpu:
            for buffer in self._outside:
                self.edges.append(self.memory_bytes)
                self._outside[buffer] = Place(0, self.memory_bytes)
                self.memory_bytes += round_up(buffer.nbytes, ALIGNMENT)
            check_arena(self.memory_bytes, backend.target)

    @functools.cached_property
    def program(self) -> Program:
        inside = {buffer: Place(0, block.offset) for buffer, block in self.blocks.items()}
        return self.backend.prepare(self.steps, inside | self._outside)
