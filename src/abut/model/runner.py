"""Runs a network stage by stage, and keeps what runs share: plans, weights and idle arenas."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from abut.arrays import pool
from abut.backends.interface import Backend, Memory
from abut.core.errors import DTypeError, ModelError
from abut.core.spec import Spec
from abut.core.view import View
from abut.graph.network import Network, Node, Value, blamed_on
from abut.graph.passes.stages import Stretch, stages
from abut.model.plan import Plan

MOST_PLANS = 64  # for each stretch

# What a run did: each plan with the seconds of its steps, and each host node with its own.
Log = list[tuple[Plan | Node, list[float]]]


class Runner:
    """It takes no locks: each change to what is shared is one operation on a list or dictionary."""

    def __init__(self, network: Network, backend: Backend, elide: bool | Collection[str]) -> None:
        self.network, self.backend, self.stages = network, backend, stages(network)
        self._elide = elide
        self._plans: dict[Stretch | Node, dict[Hashable, Plan]] = {
            stage: {} for stage in self.stages
        }
        self._packed: dict[Hashable, View] = {}
        self.idle_arenas: list[tuple[int, Memory]] = []
        # After each stage, the values that nothing later reads.
        last_use = {value: stage for stage in self.stages for value in _reads(stage)}
        self._spent: dict[Stretch | Node, list[Value]] = {stage: [] for stage in self.stages}
        for value in last_use.keys() - network.outputs.values():
            self._spent[last_use[value]].append(value)

    def plan(self, stretch: Stretch, values: Mapping[Value, Any]) -> Plan:
        """`values` has an array, or for all but the stretch's known inputs just a Spec."""
        known = {value: values[value] for value in stretch.known}
        key = (
            *[values[value].shape for value in stretch.inputs],
            *[(array.shape, array.tobytes()) for array in known.values()],
        )
        plans = self._plans[stretch]
        if (plan := plans.pop(key, None)) is None:
            specs = {
                value: Spec(values[value].shape, values[value].dtype) for value in stretch.inputs
            }
            plan = Plan(stretch, specs, known, self.backend, self._elide, self._packed)
            self._check_outputs(dict(zip(stretch.outputs, plan.outputs, strict=True)))
            for oldest in list(plans)[: max(len(plans) + 1 - MOST_PLANS, 0)]:
                plans.pop(oldest, None)
        plans[key] = plan
        return plan

    def run(self, values: dict[Value, Any], log: Log | None = None) -> None:
        """Adds the outputs to `values`. One that is there already, as a C array, is written to."""
        for stage in self.stages:
            if isinstance(stage, Node):
                start = time.perf_counter()
                self._run_node(stage, values)
                if log is not None:
                    log.append((stage, [time.perf_counter() - start]))
            else:
                self._run_stretch(stage, values, log)
            for value in self._spent[stage]:
                values.pop(value, None)

    def _run_node(self, node: Node, values: dict[Value, Any]) -> None:
        assert node.function is not None
        with blamed_on(node):
            results = node.function(*(values.get(value, value.constant) for value in node.reads()))
            for value, result in zip(node.writes(), results, strict=True):
                is_tensor = value.dtype is not None and value.dtype.kind != "O"
                if is_tensor and not isinstance(result, np.ndarray):
                    raise DTypeError(
                        f"output {value.name!r} is a {type(result).__name__}; expected an array"
                    )
                values[value] = result.astype(value.dtype, copy=False) if is_tensor else result
        self._check_outputs(
            {value: values[value] for value in node.writes() if value.dtype is not None}
        )

    def _run_stretch(self, stretch: Stretch, values: dict[Value, Any], log: Log | None) -> None:
        plan = self.plan(stretch, values)
        program = plan.program
        inputs = [np.require(values[value], requirements=["C", "A"]) for value in stretch.inputs]
        for value, spec in zip(stretch.outputs, plan.outputs, strict=True):
            if value not in values:
                values[value] = pool.empty(spec.shape, spec.dtype)
        arena = self._take_arena(plan.arena_bytes)
        memories = [arena[1], *inputs, *[values[value] for value in stretch.outputs]]
        if log is None:
            program.run(memories)
        else:
            log.append((plan, program.time(memories)))
        self.idle_arenas.append(arena)

    def _take_arena(self, nbytes: int) -> tuple[int, Memory]:
        try:
            if (arena := self.idle_arenas.pop())[0] >= nbytes:
                return arena
            del arena  # freed before its successor is made
        except IndexError:
            pass
        return nbytes, self.backend.allocate(nbytes)

    def _check_outputs(self, results: Mapping[Value, Any]) -> None:
        for port, value in self.network.outputs.items():
            if value in results and not port.admits(results[value].shape):
                raise ModelError(
                    f"output {port.name!r} is declared with shape {port.shape}, "
                    f"but comes out as {results[value].shape}"
                )


def _reads(stage: Stretch | Node) -> list[Value]:
    return stage.reads() if isinstance(stage, Node) else stage.inputs + stage.known
