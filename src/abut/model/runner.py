"""Runs a network stage by stage, and keeps its plans."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from abut.backends.interface import Timing
from abut.interop import result_pool
from abut.interop.device import DeviceArray, Library
from abut.ir.errors import DTypeError
from abut.ir.network import Engine, Network, Node, Value, blamed_on
from abut.ir.spec import INT32, Spec
from abut.ir.stopping import checkpoint
from abut.ir.view import Buffer, View, dense_strides
from abut.joins.reserve import Reserve
from abut.model import control
from abut.model.control import on_host
from abut.model.devices import ModelDevice
from abut.model.plan import BoundPlan, PartitionPlan
from abut.model.planner import Pieces, Planner, PlanOptions, planners
from abut.model.rooms import is_at, plain, with_room, writable
from abut.operators.scope import NeedsRoom
from abut.passes.stages import Partition, stages

_C_AND_ALIGNED = 0x101  # the flags of a NumPy array that is C-ordered and aligned

# What a run did: each plan with the times of its steps, and each host node with its own.
Log: TypeAlias = list[tuple[PartitionPlan | Node, list[Timing]]]


class Runner:
    """Runs one network.

    It takes no locks, since each change to shared state is one operation on a dictionary.
    """

    def __init__(
        self, network: Network, devices: Sequence[ModelDevice], elide: bool | Collection[str]
    ) -> None:
        """Each node runs on the first of `devices` that can run it."""
        self.network, self.devices, self._elide = network, devices, elide
        found, self._results = stages(network), set(network.outputs)
        self.stages = planners(found, PlanOptions(devices, self._results, elide))
        self._bodies: dict[Network, Runner] = {}
        # After each stage, the values that nothing later reads.
        self._spent: list[list[Value]] = [[] for _ in found]
        last_use = {value: number for number, one in enumerate(found) for value in _reads(one)}
        for value in last_use.keys() - self._results:
            self._spent[last_use[value]].append(value)

    def for_outputs(self, outputs: Sequence[Value]) -> Runner:
        """A runner for some of the outputs. It has its own plans, but shares packed weights."""
        (network := Network(self.network.inputs, list(outputs), self.network.nodes)).prune()
        return Runner(network, self.devices, self._elide)

    def replanning_reasons(self) -> list[str]:
        """Why some new shapes have needed plans of their own."""
        found, waiting = list[str](), [*self.stages]
        while waiting:
            if isinstance(stage := waiting.pop(), Planner):
                found += filter(None, [stage.replanning_reason])
                waiting += (
                    x for family in list(stage.families.values()) for x in family.pieces or ()
                )
        return found + [
            one for body in list(self._bodies.values()) for one in body.replanning_reasons()
        ]

    def first_plan(self, values: dict[Value, Any], is_exact: bool = True) -> BoundPlan | None:
        """The plan of the first stage, made without running anything.

        `values` may hold arrays or their `Spec`s. It is None if the stage runs on the host, is cut
        into pieces, or needs the values of an input.
        """
        first = self.stages[0] if self.stages else None
        if not isinstance(first, Planner) or first.partition.known:
            return None
        bound, _ = self._plan(first, values, None, is_exact)
        return None if isinstance(bound, list) else bound

    def run(
        self, values: dict[Value, Any], log: Log | None = None, library: Library | None = None
    ) -> list[Value]:
        """Adds the outputs to `values`, and gives the values whose arrays nothing else holds.

        An output that is there already, as a C array, may be written to. What is made on the device
        of `library` stays there, as a `DeviceArray`. A join that starts with a `Reserve` goes into
        its spare room, and is then one itself.
        """
        fresh: list[Value] = []
        for stage, spent in zip(self.stages, self._spent, strict=True):
            waiting = [stage]
            while waiting:
                if isinstance(stage := waiting.pop(), Node):
                    self._run_node(stage, values, log, library)
                    continue
                try:
                    bound, inputs = self._plan(stage, values, library, log is not None)
                except NeedsRoom as need:
                    given = {value: values[value] for value in stage.partition.inputs}
                    values |= with_room(given, need.extra)
                    waiting.append(stage)
                    continue
                if isinstance(bound, list):
                    waiting += reversed(bound)
                elif self._run_plan(bound, stage.device, inputs, values, log, library):
                    fresh += bound.plan.made
                else:
                    waiting.append(stage.direct())
            for value in spent:
                values.pop(value, None)
        return fresh

    def _plan(
        self, planner: Planner, values: dict[Value, Any], library: Library | None, is_exact: bool
    ) -> tuple[BoundPlan | Pieces, list[Any]]:
        """The plan, and the memory of each input."""
        inputs, layouts, backend = [], list[Any](), planner.device.backend
        for value in planner.partition.inputs:
            array = values[value]
            if type(array) is np.ndarray and array.flags.num & _C_AND_ALIGNED == _C_AND_ALIGNED:
                layouts.append((array.shape, None))
            elif type(array) is Reserve and is_at(array.storage, backend):
                storage, axis, length, shown = array
                if length == storage.shape[axis] or shown > length:
                    storage, *_ = values[value] = writable(array)
                shape = storage.shape
                layouts.append(((*shape[:axis], length, *shape[axis + 1 :], shape[axis]), axis))
                array = storage.span() if type(storage) is DeviceArray else storage
            else:
                stays, array = library and library.backend is backend, plain(array)
                array, layout = _dense(array if stays else on_host(array))
                layouts.append(layout)
            inputs.append(array)
        if not planner.partition.known:
            return planner.plan(tuple(layouts), values, is_exact), inputs
        known = {value: on_host(plain(values[value])) for value in planner.partition.known}
        layouts += ((array.shape, array.tobytes()) for array in known.values())
        return planner.plan(tuple(layouts), ChainMap(known, values), is_exact), inputs

    def _run_plan(
        self,
        bound: BoundPlan,
        device: ModelDevice,
        arrays: list[Any],
        values: dict[Value, Any],
        log: Log | None,
        library: Library | None,
    ) -> bool:
        """False means that the plan found missing data, and has made no outputs."""
        plan, executable, tables, outputs, _ = bound
        library = library if library and library.backend is plan.backend else None
        made: dict[Value, Any] = {}
        arrays += tables
        for value, shape, dtype, axes, extended in outputs:
            if extended is not None:
                storage, axis, _, shown = values[extended]
                made[value] = Reserve(storage, axis, shape[axis], shown)
                continue
            if (array := values.get(value)) is None or array.shape != shape:
                if library is None:
                    array = result_pool.empty(shape, dtype)
                else:
                    strides = dense_strides(shape, dtype.itemsize)
                    array = library.adopt(library.empty(shape, dtype, strides))
                made[value] = array if axes is None else array.transpose(axes)
            arrays.append(array.span() if type(array) is DeviceArray else array)
        if plan.checked:
            arrays.append(fault := np.zeros(3, INT32))
        if plan.has_alarm:
            arrays.append(alarm := np.zeros(1, INT32))
        arena = device.arenas.take(executable.arena_bytes)
        stream = None if library is None else library.stream()
        if log is None:
            executable.run(arena.memory, arrays, stream)
        else:
            log.append((plan, executable.time(arena.memory, arrays, stream)))
        device.arenas.give(arena)
        if plan.has_alarm and alarm[0]:
            return False
        if plan.checked and fault[0]:
            raise bound.error(fault)
        # A join has written into the spare room. Marking a position there as shown makes any later
        # join copy the array, rather than overwrite that result.
        for value in plan.filled:
            storage, axis, length, _ = values[value]
            values[value] = Reserve(storage, axis, length, shown=length + 1)
        values.update(made)
        values.update(plan.constants)
        return True

    def _run_node(
        self, node: Node, values: dict[Value, Any], log: Log | None, library: Library | None
    ) -> None:
        def run_body(body: Network, given: dict[Value, Any]) -> list[Any]:
            checkpoint()
            if body not in self._bodies:
                self._bodies[body] = Runner(body, self.devices, self._elide)
            self._bodies[body].run(given, log, library)
            return [given.get(value, value.constant) for value in body.outputs]

        checkpoint()
        start = time.perf_counter()
        inputs = [plain(values.get(x, x.constant)) for x in node.reads()]
        with blamed_on(node):
            if node.engine is Engine.CONTROL:
                results: Sequence[Any] = control.run(node, inputs, run_body)
            else:
                assert node.function is not None
                results = node.function(*map(on_host, inputs))
            for value, result in zip(node.writes(), results, strict=True):
                values[value] = _as_typed(value, result)
        if log is not None:
            own = node.engine is not Engine.CONTROL  # the bodies have their own entries
            log.append((node, [Timing(time.perf_counter() - start)] * own))


def _reads(stage: Partition | Node) -> list[Value]:
    return stage.reads() if isinstance(stage, Node) else stage.inputs + stage.known


def _as_typed(value: Value, result: Any) -> Any:
    """Casts a host node's result to the type that the importer found, which kernels rely on."""
    if value.dtype is None or type(result) is DeviceArray:
        return result
    if not isinstance(result, np.ndarray):
        raise DTypeError(f"output {value.name!r} is a {type(result).__name__}; expected an array")
    return result.astype(value.dtype, copy=False)


def _dense(array: Any) -> tuple[Any, tuple[tuple[int, ...], tuple[int, ...] | None]]:
    """The array's memory without gaps, and its `InputLayout`. It copies only if it must.

    A `DeviceArray` that gets here is dense already.
    """
    if isinstance(array, Spec):
        return array, (array.shape, None)
    if type(array) is DeviceArray and array.is_c_ordered:
        return array.span(), (array.shape, None)
    order = tuple(View(Buffer(0), 0, array.shape, array.strides, array.dtype).order())
    if type(array) is DeviceArray:
        return array.span(), (array.shape, order)
    ordered = array.transpose(order)
    if not array.flags.c_contiguous and ordered.flags.c_contiguous and array.flags.aligned:
        return ordered, (array.shape, order)
    return np.require(array, requirements=["C", "A"]), (array.shape, None)
