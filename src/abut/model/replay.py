"""Repeats the last run on device arrays of the same shapes, and skips the checks.

A small network takes less time on a GPU than those checks take in Python.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from abut.backends.gpu.memory import Span
from abut.interop.device import Library
from abut.ir.network import Value
from abut.ir.view import dense_strides
from abut.model.plan import BoundPlan
from abut.model.planner import Planner
from abut.model.runner import Runner


class Replay:
    def __init__(
        self,
        library: Library,
        planner: Planner,
        bound: BoundPlan,
        inputs: Mapping[str, Any],
        read: list[str],
        made: Mapping[str, int],
    ) -> None:
        """`read` names the plan's inputs. `made` has each output's position in the plan."""
        self._library, self._arenas, self._executable = (
            library,
            planner.device.arenas,
            bound.executable,
        )
        self._headers = {name: (type(x), library.header(x)) for name, x in inputs.items()}
        self._read, self._made = [(name, library.adopt(inputs[name]).nbytes) for name in read], made
        self._outputs = [
            (
                functools.partial(
                    library.empty, shape, dtype, dense_strides(shape, dtype.itemsize)
                ),
                math.prod(shape) * dtype.itemsize,
            )
            for _, shape, dtype, *_ in bound.outputs
        ]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """None if the inputs differ from the last ones in more than their values."""
        library, executable = self._library, self._executable
        if inputs.keys() != self._headers.keys():
            return None
        for name, (kind, header) in self._headers.items():
            if type(array := inputs[name]) is not kind or library.header(array) != header:
                return None
        spans = [Span(*library.start(inputs[name]), nbytes) for name, nbytes in self._read]
        results = []
        for make, nbytes in self._outputs:
            results.append(result := make())
            spans.append(Span(*library.start(result), nbytes))
        arena = self._arenas.take(executable.arena_bytes)
        executable.run(arena.memory, spans, library.stream())
        self._arenas.give(arena)
        return {name: results[number] for name, number in self._made.items()}


def replay_of(
    runner: Runner,
    library: Library,
    inputs: Mapping[str, Any],
    taken: Mapping[str, tuple[Value, Any]],
    outputs: Mapping[str, Value],
) -> Replay | None:
    """A replay of the run that has just ended, if that was one plan that copied no input.

    `taken` has, for each input, its value and the array that the run read for it.
    """
    planner = runner.stages[0] if len(runner.stages) == 1 else None
    if not isinstance(planner, Planner) or planner.device.backend is not library.backend:
        return None
    names = {value: name for name, (value, _) in taken.items()}
    for name, (_, array) in taken.items():
        given = inputs.get(name)
        if array is not given and getattr(array, "owner", None) is not given:
            return None
        if getattr(array, "library", None) is not library or library.header(given) is None:
            return None
    read = [names[value] for value in planner.partition.inputs]
    bound = planner.exact.get(tuple((taken[name][1].shape, None) for name in read))
    if not isinstance(bound, BoundPlan) or planner.partition.known or bound.plan.checked:
        return None
    places = {one.value: number for number, one in enumerate(bound.outputs)}
    if len(set(outputs.values()) & places.keys()) < len(outputs):
        return None
    made = {name: places[value] for name, value in outputs.items()}
    return Replay(library, planner, bound, inputs, read, made)
