"""Loading a network, and what callers do with one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from abut.arrays.device import DeviceArray
from abut.arrays.host import as_numpy, like
from abut.arrays.libraries import is_on_device
from abut.backends import registry
from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Backend
from abut.core.errors import (
    ArgumentError,
    DTypeError,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from abut.core.spec import Array, Shape, Spec
from abut.graph.builder import Graph
from abut.graph.importer import import_model
from abut.graph.limits import check_shape
from abut.graph.network import Port, Value
from abut.graph.passes.fuse import fuse
from abut.graph.passes.linear import simplify_convolutions
from abut.graph.passes.stages import Stretch
from abut.graph.passes.transposes import cancel_transposes
from abut.graph.reading import Content, ExternalData, Source, read_model
from abut.lowering.peaks import measure_peaks
from abut.model import resident
from abut.model.plan import Plan
from abut.model.profile import Profile, profile
from abut.model.report import JOINS, Report, fallbacks, report
from abut.model.runner import Log, Runner


class FallbackWarning(UserWarning):
    """Some nodes have no kernel, and run slowly through `onnx.reference`."""


class ModelShapeError(ModelError, ShapeError):
    """Shapes that do not fit together, in a model that fixes them all itself."""


def load(
    source: Source | Graph,
    *,
    device: str | Sequence[str] = "cpu",
    threads: int | None = None,
    fallback: bool = True,
    elide: bool | Collection[str] = True,
    external_data: ExternalData = None,
) -> Model:
    """Loads an ONNX model from a path, bytes, an `onnx.ModelProto` or an `abut.Graph`.

    Args:
        device: Where it runs; or a list, of which each node takes the first that can run it.
        threads: CPU threads; by default `ABUT_NUM_THREADS`, or every core that may be used.
        fallback: Whether nodes without a kernel may run through `onnx.reference`, with a warning.
        elide: Whether joins' inputs are written in place; or the names of the joins to do so for.
        external_data: The folder of the weight files, or their contents by name.
    """
    content = read_model(source.to_onnx() if isinstance(source, Graph) else source, external_data)
    return Model(content, device, threads, fallback, elide)


class Model:
    """A loaded network, as `load` returns it. Any number of threads may run it at once."""

    def __init__(
        self,
        content: Content,
        device: str | Sequence[str],
        threads: int | None,
        fallback: bool,
        elide: bool | Collection[str],
    ) -> None:
        backends: list[Backend] = [
            CpuBackend(threads) if one.name == "cpu" else registry.open_gpu(one.name)
            for one in registry.choose(device)
        ]
        network = import_model(content)
        if not isinstance(elide, bool):
            elide = frozenset([elide] if isinstance(elide, str) else elide)
            if unknown := elide - {
                node.name for node in network.nodes if node.op in (*JOINS, "Pad")
            }:
                raise ArgumentError(
                    f"elide names {sorted(unknown)}, which are not joins of the model"
                )
        if slow := ", ".join(f"{node.name!r} ({node.op})" for node in fallbacks(network)):
            if not fallback:
                raise UnsupportedError(f"these nodes have no kernel, and fallback is off: {slow}")
            message = f"these nodes have no kernel, and run slowly through onnx.reference: {slow}"
            warnings.warn(message, FallbackWarning, stacklevel=3)
        cancel_transposes(network)
        simplify_convolutions(network)
        fuse(network)
        self.inputs: tuple[Port, ...] = tuple(network.inputs)
        self.outputs: tuple[Port, ...] = tuple(network.outputs)
        self.metadata = {entry.key: entry.value for entry in content.model.metadata_props}
        self.device = backends[0].name
        self._options = (device, threads, fallback, elide)
        self._open: tuple[Runner, Content] | None = (Runner(network, backends, elide), content)
        if all(port.fixed_shape is not None for port in self.inputs):
            try:
                self._first_plan(self._specs({}))
            except ShapeError as error:
                raise ModelShapeError(str(error)) from None

    def run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Gives each output by name, as a C-ordered array of its own or as the array in `out`."""
        runner, values = self._runner, self._arrays(inputs)
        if DeviceArray in map(type, values.values()):
            return resident.run_resident(runner, values, out or {})
        targets = self._targets(out, values) if out else {}
        runner.run(values)
        results, taken = {}, set[Value]()
        for port, value in runner.network.outputs.items():
            result = values.get(value, value.constant)
            # Only a compiled stretch is sure to make an array that nothing else holds.
            if isinstance(result, np.ndarray) and (value in taken or value not in self._fresh):
                result = result.copy()
            results[port.name] = result
            taken.add(value)
        for name, target in targets.items():
            _check_target(name, target, results[name])
        for name, target in targets.items():
            if target is not results[name]:
                target[...] = results[name]
        example = next(iter(inputs.values()), None)
        return {
            name: out[name]
            if out and name in out
            else like(result, example)
            if isinstance(result, np.ndarray)
            else result
            for name, result in results.items()
        }

    def __call__(self, *inputs: Any, out: Mapping[str, Any] | None = None) -> Any:
        """Takes the inputs in order, and gives the output, or a tuple if there are several."""
        names = [port.name for port in self.inputs]
        if len(inputs) != len(names):
            raise ArgumentError(f"{len(inputs)} inputs were given; expected {len(names)}: {names}")
        results = tuple(self.run(dict(zip(names, inputs, strict=True)), out).values())
        return results[0] if len(results) == 1 else results

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Report:
        """Says what each join copies and why. Needs the shapes that the model leaves open.

        Where a later shape depends on data, the model is run once, on zeros.
        """
        runner, specs = self._runner, self._specs(shapes or {})
        plans = self._first_plan(specs)
        if sum(isinstance(stage, Stretch) for stage in runner.stages) > len(plans):
            log: Log = []
            runner.run(
                {value: np.zeros(spec.shape, spec.dtype) for value, spec in specs.items()}, log
            )
            plans = [stage for stage, _ in log if isinstance(stage, Plan)]
        return report(runner.network, plans, self.device)

    def profile(self, inputs: Mapping[str, Any], repeats: int = 10) -> Profile:
        """Times each step, as the median of `repeats` runs after one to warm up."""
        logs: list[Log] = [[] for _ in range(max(repeats, 1) + 1)]
        for log in logs:
            self._runner.run(self._arrays(inputs), log)
        return profile(logs[1:], measure_peaks(self._runner.backend))

    def close(self) -> None:
        """Gives back the model's memory, once the runs in flight have ended."""
        self._open = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model pickles as its content and options, and compiles where it lands."""
        return _unpickle, (*self._parts()[1], *self._options)

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return f"<abut.Model from {inputs} to {outputs}, on {self.device}>"

    def _parts(self) -> tuple[Runner, Content]:
        if (parts := self._open) is None:
            raise ModelError("the model is closed")
        return parts

    @property
    def _runner(self) -> Runner:
        return self._parts()[0]

    @functools.cached_property
    def _fresh(self) -> set[Value]:
        return {
            x for stage in self._runner.stages if isinstance(stage, Stretch) for x in stage.outputs
        }

    def _first_plan(self, values: Mapping[Value, Any]) -> list[Plan]:
        """The plan of the first stage, if the inputs' shapes are enough to make it."""
        stages = self._runner.stages[:1]
        plans = [
            self._runner.plan(stage, values)
            for stage in stages
            if isinstance(stage, Stretch) and not stage.known
        ]
        return [plan for plan in plans if isinstance(plan, Plan)]

    def _specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[Value, Spec]:
        fixed = {
            port.name: port.fixed_shape for port in self.inputs if port.fixed_shape is not None
        }
        given = fixed | {name: getattr(shape, "shape", shape) for name, shape in shapes.items()}
        self._check_names(given, "shapes")
        specs = {}
        for port, value in self._runner.network.inputs.items():
            specs[value] = spec = Spec(
                given[port.name], np.dtype(object) if port.dtype is None else port.dtype
            )
            check_shape(spec.shape, spec.dtype.itemsize)
            _check_shape(port, spec.shape)
        return specs

    def _arrays(self, inputs: Mapping[str, Any]) -> dict[Value, Any]:
        self._check_names(inputs, "inputs")
        runner, arrays = self._runner, {}
        for port, value in runner.network.inputs.items():
            array = inputs[port.name]
            if port.dtype is not None:
                is_resident = type(array) is not np.ndarray and is_on_device(array)
                array = (
                    resident.as_input(runner, port.name, array) if is_resident else as_numpy(array)
                )
                if array.dtype != port.dtype and port.dtype.kind != "O":
                    raise DTypeError(
                        f"input {port.name!r} has dtype {array.dtype}; expected {port.dtype}"
                    )
                _check_shape(port, array.shape)
            arrays[value] = array
        return arrays

    def _check_names(self, given: Mapping[str, Any], what: str) -> None:
        if not isinstance(given, Mapping):
            raise DTypeError(
                f"{what} is a {type(given).__name__}; expected a dictionary by input name"
            )
        names = [port.name for port in self.inputs]
        if given.keys() != set(names):
            raise ArgumentError(f"{what} has {list(given)}; expected {names}")

    def _targets(self, out: Mapping[str, Any], values: dict[Value, Any]) -> dict[str, Array]:
        """Checks `out`. Arrays that kernels can safely write themselves go into `values`."""
        runner, targets = self._runner, {name: as_numpy(array) for name, array in out.items()}
        outputs = {port.name: value for port, value in runner.network.outputs.items()}
        if unknown := targets.keys() - outputs.keys():
            raise ArgumentError(f"out has {sorted(unknown)}; expected some of {list(outputs)}")
        if copied := [name for name, array in out.items() if isinstance(array, list | tuple)]:
            raise DTypeError(f"out has a list for {copied}; expected an array")
        # With one stage, no error can come after the first write.
        for plan in self._first_plan(values) if len(runner.stages) == 1 else []:
            specs = dict(zip(plan.stretch.outputs, plan.outputs, strict=True))
            for name, target in targets.items():
                value = outputs[name]
                _check_target(name, target, specs.get(value, values.get(value, value.constant)))
            for name, target in targets.items():
                is_apart = not any(np.may_share_memory(target, array) for array in values.values())
                if outputs[name] in specs and target.flags.carray and is_apart:
                    values.setdefault(outputs[name], target)
        return targets


def _check_shape(port: Port, shape: Shape) -> None:
    if not port.admits(shape):
        raise ShapeError(f"input {port.name!r} has shape {shape}; expected {port.shape}")


def _check_target(name: str, target: Array, result: Array | Spec) -> None:
    resident.check_target(name, target, result)
    if not target.flags.writeable:
        raise ArgumentError(f"out[{name!r}] is read-only")


def _unpickle(model: Any, weights: dict[str, Array], *options: Any) -> Model:
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        return Model(Content(model, weights), *options)
