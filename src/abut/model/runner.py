"""Runs a network stage by stage, and keeps what runs share: plans, weights and idle arenas."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from abut.backends.interface import Backend, Memory
from abut.compute.limits import Refusal
from abut.interop import pool
from abut.interop.device import DeviceArray, Library
from abut.ir.errors import DTypeError, ModelError
from abut.ir.network import NeedsHost, Network, Node, Value, blamed_on
from abut.ir.spec import Array, Spec
from abut.ir.view import View, dense_strides
from abut.model.plan import StretchPlan
from abut.passes.stages import Stretch, hand_on, hand_to_host, stages

MOST_PLANS = 64  # for each stretch

# What a run did: each plan with the seconds of its steps, and each host node with its own.
Log = list[tuple[StretchPlan | Node, list[float]]]
# A stretch that one device cannot run whole comes in pieces, each with plans of its own.
_Pieces: TypeAlias = dict[Stretch | Node, "_Plans"]
_Plans: TypeAlias = dict[Hashable, StretchPlan | _Pieces]


class Arena(NamedTuple):
    nbytes: int
    memory: Memory


class Runner:
    """It takes no locks: each change to what is shared is one operation on a list or dictionary."""

    def __init__(
        self, network: Network, backends: Sequence[Backend], elide: bool | Collection[str]
    ) -> None:
        """Each node runs on the first of `backends` that can run it."""
        self.network, self.stages = network, stages(network)
        self.outputs = {port.name: value for port, value in network.outputs.items()}
        self.backend, self.backends, self._elide = backends[0], backends, elide
        self._plans: dict[Stretch, _Plans] = {x: {} for x in self.stages if isinstance(x, Stretch)}
        self._packed: list[dict[Hashable, View]] = [{} for _ in backends]
        self.idle_arenas: list[list[Arena]] = [[] for _ in backends]
        # After each stage, the values that nothing later reads.
        last_use = {value: stage for stage in self.stages for value in _reads(stage)}
        self._spent: dict[Stretch | Node, list[Value]] = {stage: [] for stage in self.stages}
        for value in last_use.keys() - network.outputs.values():
            self._spent[last_use[value]].append(value)

    def plan(
        self, stretch: Stretch, values: Mapping[Value, Any], plans: _Plans | None = None
    ) -> StretchPlan | _Pieces:
        """`values` has an array, or for all but the stretch's known inputs just a Spec."""
        known = {value: _on_host(values[value]) for value in stretch.known}
        key = (
            *[values[value].shape for value in stretch.inputs],
            *[(array.shape, array.tobytes()) for array in known.values()],
        )
        plans = self._plans[stretch] if plans is None else plans
        if (plan := plans.pop(key, None)) is None:
            plan = self._new_plan(stretch, values, known)
            for oldest in list(plans)[: max(len(plans) + 1 - MOST_PLANS, 0)]:
                plans.pop(oldest, None)
        plans[key] = plan
        return plan

    def first_plan(self, values: Mapping[Value, Any]) -> StretchPlan | None:
        """The plan of the first stage, if the inputs' shapes are enough to make it in one piece."""
        first = self.stages[0] if self.stages else None
        if not isinstance(first, Stretch) or first.known:
            return None
        plan = self.plan(first, values)
        return plan if isinstance(plan, StretchPlan) else None

    def run(
        self, values: dict[Value, Any], log: Log | None = None, library: Library | None = None
    ) -> None:
        """Adds the outputs to `values`. One that is there already, as a C array, is written to.

        What is made on the device of `library` stays there, as a `DeviceArray`.
        """
        for stage in self.stages:
            if isinstance(stage, Node):
                self._run_node(stage, values, log)
            else:
                self._run_plan(self.plan(stage, values), values, log, library)
            for value in self._spent[stage]:
                values.pop(value, None)

    def _new_plan(
        self, stretch: Stretch, values: Mapping[Value, Any], known: Mapping[Value, Array]
    ) -> StretchPlan | _Pieces:
        specs = {value: Spec(values[value].shape, values[value].dtype) for value in stretch.inputs}
        backend, packed = self.backends[stretch.choice], self._packed[stretch.choice]
        try:
            plan = StretchPlan(stretch, specs, known, backend, self._elide, packed)
        except NeedsHost as need:
            return {piece: {} for piece in hand_to_host(stretch, need.node)}
        except Refusal as refusal:
            if backend is self.backends[-1]:
                raise
            return {piece: {} for piece in hand_on(stretch, refusal.node)}
        self._check_outputs(dict(zip(stretch.outputs, plan.outputs, strict=True)))
        return plan

    def _run_node(self, node: Node, values: dict[Value, Any], log: Log | None) -> None:
        assert node.function is not None
        start = time.perf_counter()
        with blamed_on(node):
            results = node.function(*(_on_host(values.get(x, x.constant)) for x in node.reads()))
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
        if log is not None:
            log.append((node, [time.perf_counter() - start]))

    def _run_plan(
        self,
        plan: StretchPlan | _Pieces,
        values: dict[Value, Any],
        log: Log | None,
        library: Library | None,
    ) -> None:
        if not isinstance(plan, StretchPlan):
            for piece, plans in plan.items():
                if isinstance(piece, Node):
                    self._run_node(piece, values, log)
                else:
                    self._run_plan(self.plan(piece, values, plans), values, log, library)
            return
        stretch, backend, program = plan.stretch, plan.backend, plan.program
        library = library if library and library.backend is backend else None
        inputs = [values[x] if library else _on_host(values[x]) for x in stretch.inputs]
        for value, spec in zip(stretch.outputs, plan.outputs, strict=True):
            if value not in values:
                values[value] = _empty(spec, library)
        outputs, idle = [values[x] for x in stretch.outputs], self.idle_arenas[stretch.choice]
        arena = _take_arena(idle, backend, plan.memory_bytes)
        if backend.target.is_cpu:
            inputs = [
                x if x.flags.c_contiguous and x.flags.aligned else np.array(x, order="C")
                for x in inputs
            ]
            arguments: tuple[Any, ...] = ([arena.memory, *inputs, *outputs],)
        else:
            transfers = [
                (
                    array.span() if type(array) is DeviceArray else array,
                    arena.memory.part(edge, array.nbytes),
                )
                for array, edge in zip([*inputs, *outputs], plan.edges, strict=True)
            ]
            stream = library.stream() if library else None
            arguments = ([arena.memory], transfers[: len(inputs)], transfers[len(inputs) :], stream)
        if log is None:
            program.run(*arguments)
        else:
            log.append((plan, program.time(*arguments)))
        idle.append(arena)

    def _check_outputs(self, results: Mapping[Value, Any]) -> None:
        for port, value in self.network.outputs.items():
            if value in results and not port.admits(results[value].shape):
                raise ModelError(
                    f"output {port.name!r} is declared with shape {port.shape}, "
                    f"but comes out as {results[value].shape}"
                )


def _reads(stage: Stretch | Node) -> list[Value]:
    return stage.reads() if isinstance(stage, Node) else stage.inputs + stage.known


def _on_host(array: Any) -> Any:
    return array.numpy() if type(array) is DeviceArray else array


def _empty(spec: Spec, library: Library | None) -> Any:
    if library is None:
        return pool.empty(spec.shape, spec.dtype)
    strides = dense_strides(spec.shape, spec.dtype.itemsize)
    return library.adopt(library.empty(spec.shape, spec.dtype, strides))


def _take_arena(idle: list[Arena], backend: Backend, nbytes: int) -> Arena:
    try:
        if (arena := idle.pop()).nbytes >= nbytes:
            return arena
        del arena  # freed before its successor is made
    except IndexError:
        pass
    return Arena(nbytes, backend.allocate(nbytes))
