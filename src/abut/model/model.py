"""Loading a network, and what callers do with one."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abut.compute.halves import precision_named
from abut.compute.peaks import measure_peaks
from abut.frontends.builder.graph import Graph
from abut.frontends.onnx.external import ExternalData
from abut.frontends.onnx.importer import Imported, import_model
from abut.frontends.onnx.reading import Content, Source, read_model
from abut.interop.device import DeviceArray
from abut.interop.store import Store, lent
from abut.ir.errors import (
    ArgumentError,
    DTypeError,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from abut.ir.network import Network, Node, Port, Value
from abut.ir.spec import Array, Spec
from abut.model.collector import paused_collector
from abut.model.devices import open_devices
from abut.model.plan import PartitionPlan
from abut.model.profile import Profile, profile
from abut.model.replay import replay_of
from abut.model.report import JOINS, Report, fallbacks, report
from abut.model.resident import device_results, library_for
from abut.model.results import host_results, host_targets, named_targets, write_in_place
from abut.model.runner import Log, Runner
from abut.model.signature import Signature
from abut.model.stream import Stream
from abut.passes.attention import fuse_attention
from abut.passes.fuse import fuse
from abut.passes.linear import simplify_convolutions, split_batch_norms
from abut.passes.quantization import keep_integers
from abut.passes.siblings import merge_siblings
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
    precision: str | None = None,
) -> Model:
    """Loads an ONNX model from a path, bytes, an `onnx.ModelProto` or an `abut.Graph`.

    Args:
        device: Where it runs; or a list, of which each node takes the first that can run it.
        threads: CPU threads; by default `ABUT_NUM_THREADS`, or every core that may be used.
        fallback: Whether nodes without a kernel may run through `onnx.reference`, with a warning.
        elide: Whether joins' inputs are written in place; or the names of the joins to do so for.
        external_data: The folder of the weight files, or their contents by name.
        precision: "bfloat16" or "float16" lets products round their operands to that type, and
            "float32" does not. By default it is the type of the file's own products.
    """
    source = source.to_onnx() if isinstance(source, Graph) else source
    with paused_collector():
        return Model(read_model(source, external_data), device, threads, fallback, elide, precision)


class _Parts(NamedTuple):
    content: Content
    usual: Signature
    with_defaults: dict[frozenset[str], Signature]  # by the initializers that the caller replaces


class Model:
    """A loaded network, as `load` returns it. Any number of threads may run it at once."""

    def __init__(
        self,
        content: Content,
        device: str | Sequence[str],
        threads: int | None,
        fallback: bool,
        elide: bool | Collection[str],
        precision: str | None = None,
    ) -> None:
        self._options = (device, threads, fallback, elide := _frozen(elide), precision)
        asked = None if precision is None else precision_named(precision)
        with paused_collector():
            imported = _optimised(content, ())
        _check_joins(imported.network, elide)
        _announce_fallbacks(imported.network, fallback)
        self.inputs: tuple[Port, ...] = tuple(imported.inputs)
        self.outputs: tuple[Port, ...] = tuple(imported.outputs)
        self.defaults: tuple[Port, ...] = tuple(imported.defaults)
        self.metadata = {entry.key: entry.value for entry in content.model.metadata_props}
        devices = open_devices(device, threads, imported.precision if asked is None else asked)
        self.device, self.precision = devices[0].backend.name, devices[0].precision.name
        usual = Signature(imported, Runner(imported.network, devices, elide))
        self._open: _Parts | None = _Parts(content, usual, {})
        if all(port.fixed_shape is not None for port in self.inputs):
            try:
                usual.runner.first_plan(usual.specs({}))
            except ShapeError as error:
                raise ModelShapeError(str(error)) from None

    def run(
        self, inputs: Mapping[str, Any], out: Any = None, *, outputs: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Gives each output by name, as a C-ordered array of its own or as the array in `out`.

        `out` is a dictionary by output name, or just an array if the model has one output.
        `outputs` names the only ones to compute.
        """
        signature = self._signature(inputs)
        if outputs is not None:
            signature = signature.for_outputs([outputs] if isinstance(outputs, str) else outputs)
        if out is None and (replay := signature.replay) and (results := replay.run(inputs)):
            return results
        values, named = signature.arrays(inputs), signature.outputs
        out = {} if out is None else named_targets(named, out)
        if DeviceArray in map(type, values.values()) and (library := library_for(values, out)):
            taken = {port.name: (x, values[x]) for port, x in signature.inputs.items()}
            unshared = set(signature.runner.run(values, library=library))
            signature.replay = replay_of(signature.runner, library, inputs, taken, named)
            return device_results(library, named, values, unshared, out)
        targets = host_targets(out) if out else {}
        if targets:
            write_in_place(signature, targets, values)
        unshared = set(signature.runner.run(values))
        return host_results(inputs, named, values, unshared, out, targets)

    def stream(
        self, carry: Mapping[str, str] | None = None, *, initial: Mapping[str, Any] | None = None
    ) -> Stream:
        """For runs in a row, in which some outputs stay inside as the next run's inputs.

        Args:
            carry: The input that each such output feeds; by default, by the exporters' usual names.
            initial: Inputs' first values; by default a cache is empty, and other state is zeros.
        """
        return Stream(lambda: self._parts().usual, carry, initial)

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
        signature = self._signature(inputs := {} if inputs is None else inputs)
        runner, specs = signature.runner, signature.specs(inputs)
        plans = [first.plan] if (first := runner.first_plan(specs)) else []
        if sum(not isinstance(x, Node) or bool(x.bodies) for x in runner.stages) > len(plans):
            plans = _plans_of_a_run(signature, inputs, specs)
        slow = (f"new shapes are planned one by one: {why}" for why in runner.replanning_reasons())
        return report(runner.network, plans, self.device, [*signature.notes, *dict.fromkeys(slow)])

    def profile(self, inputs: Mapping[str, Any], repeats: int = 10) -> Profile:
        """Times each step, as the median of `repeats` runs after one to warm up."""
        logs: list[Log] = [[] for _ in range(max(repeats, 1) + 1)]
        signature = self._signature(inputs)
        for log in logs:
            signature.runner.run(signature.arrays(inputs), log)
        return profile(logs[1:], measure_peaks(signature.runner.devices[0].backend))

    @property
    def content(self) -> Content:
        """The ONNX model and its weights. Only abut's own fronts use this."""
        return self._parts().content

    def close(self) -> None:
        """Gives back the model's memory, once the runs in flight have ended."""
        self._open = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model pickles as its content and options, and compiles where it lands."""
        model, weights = self.content
        return _unpickle, (model, {name: lent(x) for name, x in weights.items()}, *self._options)

    def __repr__(self) -> str:
        inputs, outputs = ([port.name for port in ports] for ports in (self.inputs, self.outputs))
        return f"<abut.Model from {inputs} to {outputs}, on {self.device}>"

    def _parts(self) -> _Parts:
        if (parts := self._open) is None:
            raise ModelError("the model is closed")
        return parts

    def _signature(self, inputs: Mapping[str, Any]) -> Signature:
        """The signature that serves these inputs.

        Initializers are folded as constants, so each set that a caller replaces needs a network of
        its own.
        """
        content, usual, others = self._parts()
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise DTypeError(
                f"inputs is a {type(inputs).__name__}; expected a dictionary by input name"
            )
        if not self.defaults or inputs.keys() == usual.names:
            return usual
        if not (fed := frozenset(port.name for port in self.defaults if port.name in inputs)):
            return usual
        if (signature := others.get(fed)) is None:
            with paused_collector():
                imported = _optimised(content, fed)
            signature = Signature(
                imported, Runner(imported.network, usual.runner.devices, self._options[3])
            )
            others[fed] = signature
        return signature


def _optimised(content: Content, fed: Collection[str]) -> Imported:
    """Imports the model, and runs the passes that need no shapes."""
    with Store() as store:
        imported = import_model(content, fed, store.keep)
        for network in list(imported.network.networks()):
            split_batch_norms(network)
            imported.notes.extend(keep_integers(network, store.keep))
            cancel_transposes(network)
            simplify_convolutions(network, store.keep)
            fuse(network)
            fuse_attention(network)
            merge_siblings(network, store.keep)
    return imported


def _plans_of_a_run(
    signature: Signature, inputs: Mapping[str, Any], specs: Mapping[Value, Spec]
) -> list[PartitionPlan]:
    """Runs the model once to find its plans, for when those depend on data."""
    given = {port.name for port in signature.inputs if port.dtype is None}
    arrays = {name: x for name, x in inputs.items() if hasattr(x, "ndim") or name in given}
    zeros = {
        port.name: np.zeros(specs[value].shape, specs[value].dtype)
        for port, value in signature.inputs.items()
        if port.name not in arrays and port.dtype is not None
    }
    values, log = signature.arrays(arrays | zeros), Log()
    try:
        signature.runner.run(values, log)
    except (ModelError, ShapeError) as error:
        if not zeros:
            raise
        raise type(error)(
            f"{error}. To explain it, the model was run on zeros for {list(zeros)}; "
            "give the arrays of those that decide a shape"
        ) from error
    return list(dict.fromkeys(stage for stage, _ in log if isinstance(stage, PartitionPlan)))


def _frozen(elide: bool | Collection[str]) -> bool | frozenset[str]:
    if isinstance(elide, bool):
        return elide
    if not isinstance(elide, Iterable):
        raise ArgumentError(f"elide is {elide!r}; expected True, False or the names of joins")
    return frozenset([elide] if isinstance(elide, str) else elide)


def _check_joins(network: Network, elide: bool | frozenset[str]) -> None:
    joins = {node.name for node in network.all_nodes() if node.op in (*JOINS, "Pad")}
    if not isinstance(elide, bool) and (unknown := elide - joins):
        raise ArgumentError(
            f"elide names {sorted(unknown, key=str)}, which are not joins of the model"
        )


def _announce_fallbacks(network: Network, are_allowed: bool) -> None:
    if nodes := ", ".join(f"{node.name!r} ({node.op})" for node in fallbacks(network)):
        if not are_allowed:
            raise UnsupportedError(f"these nodes have no kernel, and fallback is off: {nodes}")
        message = f"these nodes have no kernel, and run slowly through onnx.reference: {nodes}"
        warnings.warn(message, FallbackWarning, stacklevel=4)


def _unpickle(model: Any, weights: dict[str, Array], *options: Any) -> Model:
    with Store() as store:
        weights = {name: store.keep(x) for name, x in weights.items()}
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        return Model(Content(model, weights), *options)
