"""Loading a network, and what callers do with one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from abut.backends import registry
from abut.backends.cpu.backend import CpuBackend
from abut.backends.interface import Backend
from abut.compute.peaks import measure_peaks
from abut.frontends.builder.graph import Graph
from abut.frontends.onnx.importer import import_model
from abut.frontends.onnx.reading import Content, ExternalData, Source, read_model
from abut.interop.device import DeviceArray
from abut.interop.host import like
from abut.ir.errors import (
    ArgumentError,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from abut.ir.network import Network, Port, Value
from abut.ir.spec import Array, Spec
from abut.model import resident
from abut.model.arguments import input_arrays, input_specs
from abut.model.collector import paused_collector
from abut.model.plan import StretchPlan
from abut.model.profile import Profile, profile
from abut.model.report import JOINS, Report, fallbacks, report
from abut.model.runner import Log, Runner
from abut.model.targets import host_targets, named_targets, write_targets
from abut.passes.fuse import fuse
from abut.passes.linear import simplify_convolutions, split_batch_norms
from abut.passes.stages import Stretch
from abut.passes.transposes import cancel_transposes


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
        network = _optimised(content)
        elide = _chosen_joins(network, elide)
        _announce_fallbacks(network, fallback)
        self.inputs: tuple[Port, ...] = tuple(network.inputs)
        self.outputs: tuple[Port, ...] = tuple(network.outputs)
        self.metadata = {entry.key: entry.value for entry in content.model.metadata_props}
        self.device = backends[0].name
        self._options = (device, threads, fallback, elide)
        self._open: tuple[Runner, Content] | None = (Runner(network, backends, elide), content)
        if all(port.fixed_shape is not None for port in self.inputs):
            try:
                self._runner.first_plan(input_specs(self._runner, {}))
            except ShapeError as error:
                raise ModelShapeError(str(error)) from None

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> dict[str, Any]:
        """Gives each output by name, as a C-ordered array of its own or as the array in `out`.

        `out` is a dictionary by output name, or just an array if the model has one output.
        """
        runner, values = self._runner, input_arrays(self._runner, inputs)
        out = {} if out is None else named_targets(runner, out)
        if DeviceArray in map(type, values.values()):
            return resident.run_resident(runner, values, out)
        targets = host_targets(runner, out, values) if out else {}
        runner.run(values)
        results = self._results(values)
        if out:
            write_targets(out, targets, results)
        example = next(iter(inputs.values()), None)
        for name, result in results.items():
            if isinstance(result, np.ndarray):
                results[name] = out[name] if name in out else like(result, example)
        return results

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Takes the inputs in order, and gives the output, or a tuple if there are several."""
        names = [port.name for port in self.inputs]
        if len(inputs) != len(names):
            raise ArgumentError(f"{len(inputs)} inputs were given; expected {len(names)}: {names}")
        results = tuple(self.run(dict(zip(names, inputs, strict=True)), out).values())
        return results[0] if len(results) == 1 else results

    def explain(self, inputs: Mapping[str, Any] | None = None) -> Report:
        """Says what each join copies and why. Takes a shape or an array for each open input.

        Unless shapes are enough to plan all of it, the model is run once: on the arrays given, and
        on zeros for the other inputs.
        """
        runner, inputs = self._runner, {} if inputs is None else inputs
        specs = input_specs(runner, inputs)
        plans = [first] if (first := runner.first_plan(specs)) else []
        if sum(isinstance(stage, Stretch) for stage in runner.stages) > len(plans):
            plans = _plans_of_a_run(runner, inputs, specs)
        return report(runner.network, plans, self.device)

    def profile(self, inputs: Mapping[str, Any], repeats: int = 10) -> Profile:
        """Times each step, as the median of `repeats` runs after one to warm up."""
        logs: list[Log] = [[] for _ in range(max(repeats, 1) + 1)]
        for log in logs:
            self._runner.run(input_arrays(self._runner, inputs), log)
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

    def _results(self, values: Mapping[Value, Any]) -> dict[str, Any]:
        results, taken = {}, set[Value]()
        for name, value in self._runner.outputs.items():
            result = values.get(value, value.constant)
            # Only a compiled stretch is sure to make an array that nothing else holds.
            if isinstance(result, np.ndarray) and (value in taken or value not in self._fresh):
                result = result.copy()
            results[name] = result
            taken.add(value)
        return results


@paused_collector()
def _optimised(content: Content) -> Network:
    network = import_model(content)
    for rewrite in (split_batch_norms, cancel_transposes, simplify_convolutions, fuse):
        rewrite(network)
    return network


def _plans_of_a_run(
    runner: Runner, inputs: Mapping[str, Any], specs: Mapping[Value, Spec]
) -> list[StretchPlan]:
    arrays = {name: x for name, x in inputs.items() if hasattr(x, "ndim")}
    zeros = {
        port.name: np.zeros(specs[value].shape, specs[value].dtype)
        for port, value in runner.network.inputs.items()
        if port.name not in arrays
    }
    values, log = input_arrays(runner, arrays | zeros), Log()
    try:
        runner.run(values, log)
    except (ModelError, ShapeError) as error:
        if not zeros:
            raise
        raise type(error)(
            f"{error}. To explain it, the model was run on zeros for {list(zeros)}; "
            "give the arrays of those that decide a shape"
        ) from error
    return [stage for stage, _ in log if isinstance(stage, StretchPlan)]


def _chosen_joins(network: Network, elide: bool | Collection[str]) -> bool | frozenset[str]:
    if isinstance(elide, bool):
        return elide
    if not isinstance(elide, Iterable):
        raise ArgumentError(f"elide is {elide!r}; expected True, False or the names of joins")
    names = frozenset([elide] if isinstance(elide, str) else elide)
    if unknown := names - {node.name for node in network.nodes if node.op in (*JOINS, "Pad")}:
        raise ArgumentError(
            f"elide names {sorted(unknown, key=str)}, which are not joins of the model"
        )
    return names


def _announce_fallbacks(network: Network, are_allowed: bool) -> None:
    if nodes := ", ".join(f"{node.name!r} ({node.op})" for node in fallbacks(network)):
        if not are_allowed:
            raise UnsupportedError(f"these nodes have no kernel, and fallback is off: {nodes}")
        message = f"these nodes have no kernel, and run slowly through onnx.reference: {nodes}"
        warnings.warn(message, FallbackWarning, stacklevel=4)


def _unpickle(model: Any, weights: dict[str, Array], *options: Any) -> Model:
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        return Model(Content(model, weights), *options)
