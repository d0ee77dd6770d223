"""Runs of a model in a row, between which some outputs stay inside as the next run's inputs."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.interop.device import Library, own_library
from abut.ir.errors import ArgumentError, DTypeError, ShapeError
from abut.ir.forks import Locked
from abut.ir.network import Value
from abut.joins.reserve import Reserve, copied, empty, resized, write
from abut.model.carrying import first_value, state_inputs
from abut.model.control import on_host
from abut.model.plan import PartitionPlan
from abut.model.report import Report, report
from abut.model.resident import device_results, library_for
from abut.model.results import host_results, host_targets, named_targets
from abut.model.rooms import with_room
from abut.model.runner import Log
from abut.model.signature import Signature
from abut.operators.limits import TooLargeError


class _State(NamedTuple):
    """What a stream carries. A run makes a new one, so a failed run leaves the old one valid."""

    arrays: dict[str, Any]  # by input name: a `Reserve` if it grows, and else a plain array
    # The inputs that a run has replaced, which `truncate` cannot undo.
    overwritten: frozenset[str] = frozenset()


class Stream(Locked):
    """A model with state, as `Model.stream` returns it. Calls from any thread take turns."""

    def __init__(
        self, signature: Callable[[], Signature], carry: Any, initial: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(initial := {} if initial is None else initial, Mapping):
            raise DTypeError(
                f"initial is a {type(initial).__name__}; expected a dictionary by name"
            )
        super().__init__()
        self._signature = signature
        self._state_inputs = state_inputs(whole := signature(), carry, initial)
        carried = {entry.output for entry in self._state_inputs.values()}
        self._outputs = {name: x for name, x in whole.outputs.items() if name not in carried}
        self._values = {
            name: whole.inputs[entry.port] for name, entry in self._state_inputs.items()
        }
        self._others = whole.for_inputs(whole.names - self._state_inputs.keys())
        backend: Any = whole.runner.devices[0].backend
        self._own_library = self._library = None if backend.target.is_cpu else own_library(backend)
        given = whole.for_inputs(initial).arrays(initial)
        self._initial = {
            name: self._copied_to_device(given[self._values[name]]) for name in initial
        }
        self.reset()

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> dict[str, Any]:
        """As `Model.run`, without what is carried. If it fails, the state is as it was."""
        out = {} if out is None else named_targets(self._outputs, out)
        with self._lock:
            try:
                results, self._state = self._advance(inputs, out, None)
            except MemoryError as error:  # under a limit that the checks do not see, as `ulimit`
                raise TooLargeError("the stream needs more memory than there is") from error
        return results

    def explain(self, inputs: Mapping[str, Any]) -> Report:
        """As `Model.explain`, for the run that these arrays would be. The state stays as it is."""
        signature, log = self._signature(), Log()
        with self._lock:
            self._advance(inputs, {}, log)
        plans = list(dict.fromkeys(stage for stage, _ in log if isinstance(stage, PartitionPlan)))
        staying = {*self._values.values(), *signature.outputs.values()} - {*self._outputs.values()}
        device = signature.runner.devices[0].backend.name
        return report(signature.runner.network, plans, device, signature.notes, staying)

    @property
    def state(self) -> dict[str, Any]:
        """What the next run will get, by input name: read-only views that keep their values."""
        with self._lock:
            arrays = dict(self._state.arrays)
            shown = {name: x.all_shown() for name, x in arrays.items() if type(x) is Reserve}
            self._state = self._state._replace(arrays=arrays | shown)
        for name in self._state_inputs.keys() - arrays.keys():
            with contextlib.suppress(ArgumentError):  # its shape waits for the first run
                arrays[name] = first_value(self._state_inputs[name], {})
        return {name: _read_only(arrays[name]) for name in self._state_inputs if name in arrays}

    def reset(self) -> None:
        """Goes back to before the first run."""
        with self._lock:
            self._state = _State(
                {name: self._as_state(name, x, True) for name, x in self._initial.items()}
            )

    def truncate(self, length: int) -> None:
        """Keeps the first `length` positions of all that grows."""
        length = operator.index(length)
        with self._lock:
            arrays, overwritten = self._state
            if overwritten or all(
                entry.growth_axis is None for entry in self._state_inputs.values()
            ):
                name = min(overwritten or self._state_inputs, default=None)
                raise ArgumentError(
                    f"{name!r} is replaced by each run, so it cannot be rolled back"
                )
            growing = {name: x for name, x in arrays.items() if type(x) is Reserve}
            most = min((x.length for x in growing.values()), default=0)
            if not 0 <= length <= most:
                raise ArgumentError(f"length is {length}; expected 0 to {most}")
            shorter = {name: x._replace(length=length) for name, x in growing.items()}
            self._state = _State(arrays | shorter)

    def select(self, rows: Sequence[int]) -> None:
        """Makes a new batch of these rows of the state, as beam search needs. Rows may repeat."""
        chosen = np.asarray(on_host(rows))
        if chosen.ndim != 1 or not chosen.size or chosen.dtype.kind not in "iu":
            raise ArgumentError(f"rows is {rows!r}; expected a list of whole numbers")
        with self._lock:
            axes = {name: self._state_inputs[name].batch_axis for name in self._state.arrays}
            arrays = dict(self._state.arrays)
            if all(axis is None for axis in axes.values()):
                raise ShapeError("the state has no batch; expected a run, and an open batch size")
            for name, axis in axes.items():
                if axis is not None:
                    arrays[name] = _selected(name, arrays[name], axis, chosen.tolist())
            self._state = self._state._replace(arrays=arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        raise DTypeError("a stream cannot be pickled; pass its state to model.stream(initial=...)")

    def __repr__(self) -> str:
        return f"<abut.Stream that holds {list(self._state_inputs)}>"

    def _advance(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any], log: Log | None
    ) -> tuple[dict[str, Any], _State]:
        """Runs the model once. It gives the results and the next state, but stores neither."""
        signature = self._signature()
        if not isinstance(inputs, Mapping):
            raise DTypeError(f"inputs is a {type(inputs).__name__}; expected a dictionary by name")
        values = self._others.arrays(inputs)
        library = library_for(values, out)
        targets = host_targets(out) if out and not library else {}
        self._switch_library(library or self._own_library)
        before = self._state_for(values)
        values.update({self._values[name]: x for name, x in before.items()})
        unshared = set(signature.runner.run(values, log, self._library))
        state, outputs = self._next_state(signature, before, values, unshared), self._outputs
        for value in values.keys() & outputs.values():
            values[value] = _view(values[value]) if library else on_host(_view(values[value]))
        if library:
            return device_results(library, outputs, values, unshared, out), state
        return host_results(inputs, outputs, values, unshared, out, targets), state

    def _switch_library(self, library: Library | None) -> None:
        """Waits for the last library's queue, which may still be writing the state."""
        if (last := self._library) is not library and last is not None:
            last.backend.synchronize(last.stream())
        self._library = library

    def _state_for(self, values: Mapping[Value, Any]) -> dict[str, Any]:
        """The state to run on. The first run's inputs settle the shapes that it starts with."""
        arrays, ports = self._state.arrays, self._others.inputs.items()
        shapes = {port: values[value].shape for port, value in ports if value.is_numeric}
        if len(arrays) < len(self._state_inputs):
            missing = (name for name in self._state_inputs if name not in arrays)
            firsts = {name: first_value(self._state_inputs[name], shapes) for name in missing}
            arrays = arrays | {
                name: self._as_state(name, self._copied_to_device(x)) for name, x in firsts.items()
            }
        # Axis 1 of the inputs usually counts the new tokens. If this guess is too low, the plan
        # raises `NeedsRoom`.
        if (count := min((shape[1] for shape in shapes.values() if shape[1:]), default=1)) > 1:
            arrays = arrays | with_room(arrays, count)
        return arrays

    def _next_state(
        self,
        signature: Signature,
        before: dict[str, Any],
        values: Mapping[Value, Any],
        unshared: set[Value],
    ) -> _State:
        """Takes the carried outputs. It removes those that it keeps from `unshared`."""
        arrays, overwritten, storages = dict(before), self._state.overwritten, set[int]()
        for name, (port, output, axis) in self._state_inputs.items():
            if output is None:
                continue
            value, old = signature.outputs[output], before[name]
            new = values.get(value, value.constant)
            if type(new) is Reserve and new.axis == axis and id(new.storage) not in storages:
                storages.add(id(new.storage))
                arrays[name] = new
                continue
            # A merged decoder gives an empty tensor for a cache that it has not changed.
            if new is old or (0 in new.shape and 0 not in old.shape):
                continue
            if not port.admits(new.shape):
                wanted = f"{port.shape}, as {name!r} has"
                raise ShapeError(f"output {output!r} has shape {new.shape}; expected {wanted}")
            is_own = value in unshared and type(new) is not Reserve
            arrays[name] = self._as_state(name, new if is_own else copied(_view(new)))
            unshared.discard(value)
            if axis is None and 0 not in old.shape and name not in overwritten:
                overwritten |= {name}
        return _State(arrays, overwritten)

    def _copied_to_device(self, array: Any) -> Any:
        if self._own_library is None:
            return np.array(array, order="C")
        return self._own_library.upload([np.asarray(on_host(array), order="C")])[0]

    def _as_state(self, name: str, array: Any, is_shown: bool = False) -> Any:
        """Wraps an array that grows in a `Reserve`. No run overwrites one that `is_shown`."""
        if (axis := self._state_inputs[name].growth_axis) is None:
            return array
        length = array.shape[axis]
        return Reserve(array, axis, length, length * is_shown)


def _view(held: Any) -> Any:
    return held.view() if type(held) is Reserve else held


def _read_only(held: Any) -> Any:
    if type(view := _view(held)) is np.ndarray:
        (view := view.view()).flags.writeable = False
    return view


def _selected(name: str, held: Any, axis: int, rows: list[int]) -> Any:
    count, before = held.shape[axis], (slice(None),) * axis
    if odd := [row for row in rows if not -count <= row < count]:
        raise ShapeError(f"a row is {odd[0]}; expected one of the {count} that {name!r} has")
    if rows == list(range(count)):
        return held
    storage = held.storage if type(held) is Reserve else held
    new = empty(storage, resized(storage.shape, axis, len(rows)))
    new = Reserve(new, held.axis, held.length) if type(held) is Reserve else new
    source, target = _view(held), _view(new)
    for number, row in enumerate(rows):
        write(target[(*before, number)], source[(*before, row)])
    return new
