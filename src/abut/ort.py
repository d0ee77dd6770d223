"""ONNX Runtime's Python interface, over abut: `import abut.ort as ort`."""

from __future__ import annotations

import enum
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from abut.backends import registry
from abut.frontends.onnx.reading import read_model
from abut.ir.errors import ArgumentError, DeviceError
from abut.ir.network import Port
from abut.model.model import Model

__version__ = "1.32.0"  # of the interface that this follows, since clients test it for features

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

# The kind of device that stands in for each provider. The first name of a kind is its own.
_KINDS = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "VulkanExecutionProvider": "vulkan",
    "WebGpuExecutionProvider": "vulkan",
    "DmlExecutionProvider": "vulkan",
    "OpenCLExecutionProvider": "opencl",
    "CPUExecutionProvider": "cpu",
}
_NAMES = {kind: name for name, kind in reversed(_KINDS.items())}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class RunOptions:
    """Accepted, and without effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Such entries tune ONNX Runtime's allocators."""


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. The rest tune things that abut does not have."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """abut plans for each shape that it meets, so it needs no such promise."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Any number of threads may run a session at once, and it can be pickled."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        if options.enable_profiling or options.optimized_model_filepath:
            message = "abut writes neither ONNX Runtime's profile nor its optimised model"
            warnings.warn(message, stacklevel=2)
        self._devices = _choose_devices(providers or [_NAMES["cpu"]], provider_options)
        content = read_model(path_or_bytes)
        threads = max(options.intra_op_num_threads, 0) or None
        self.model = Model(
            content, [one.name for one in self._devices], threads, fallback=True, elide=True
        )
        proto = content.model
        self._metadata = ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.domain,
            proto.doc_string,
            proto.graph.doc_string,
            proto.model_version,
            self.model.metadata,
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Gives the outputs that are named, or else all of them."""
        names = [port.name for port in self.model.outputs]
        if unknown := [name for name in output_names or () if name not in names]:
            raise ArgumentError(f"output_names has {unknown}; expected some of {names}")
        inputs = dict(input_feed)
        if list in map(type, inputs.values()):
            for port in (*self.model.inputs, *self.model.defaults):
                if port.dtype is not None and isinstance(inputs.get(port.name), list):
                    inputs[port.name] = np.array(inputs[port.name], port.dtype)
        results = self.model.run(inputs)
        return [results[name] for name in output_names or names]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_describe, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_describe, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_describe, self.model.defaults))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        """The providers in use, each under the name of the device that serves it."""
        return [_NAMES[device.kind] for device in self._devices]

    def get_session_options(self) -> SessionOptions:
        return self._options


def get_available_providers() -> list[str]:
    """The best comes first. GPU drivers that run on the CPU are left out."""
    kinds = {device.kind for device in registry.devices() if not device.is_software}
    return [name for name, kind in _KINDS.items() if kind in kinds]


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_device() -> str:
    return "CPU" if get_available_providers() == [_NAMES["cpu"]] else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """abut keeps no log."""


def disable_telemetry_events() -> None:
    """abut sends none."""


def _choose_devices(
    providers: Sequence[Provider], options: Sequence[Mapping[str, Any]] | None
) -> list[registry.Device]:
    """A missing provider is a warning, or an error if none is left."""
    if isinstance(providers, str) or (options and len(options) != len(providers)):
        raise ArgumentError("expected a list of providers, and as many provider_options if any")
    found, missing = [], []
    for provider, given in zip(providers, options or [{}] * len(providers), strict=True):
        name, settings = (provider, given) if isinstance(provider, str) else provider
        try:
            found.append(_device_name(name, settings))
        except DeviceError as error:
            missing.append(f"{name} is not available: {error}")
    if not found:
        raise DeviceError("; ".join(missing))
    for reason in missing:
        warnings.warn(reason, stacklevel=3)
    # As in ONNX Runtime, the CPU takes the nodes that no provider can run.
    return list(dict.fromkeys([*registry.choose(found), *registry.choose("cpu")]))


def _device_name(provider: str, settings: Mapping[str, Any]) -> str:
    if (kind := _KINDS.get(provider)) is None:
        raise DeviceError(f"abut has only {list(_KINDS)}")
    name = kind if kind == "cpu" else f"{kind}:{settings.get('device_id', 0)}"
    return registry.choose(name)[0].name


def _describe(port: Port) -> NodeArg:
    return NodeArg(port.name, port.kind, list(port.shape or ()))
