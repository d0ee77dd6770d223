"""Execution providers, and the devices that stand in for them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from abut.backends import registry
from abut.ir.errors import ArgumentError, DeviceError

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

# The kinds of device that may serve each provider. The first name of a kind is its own.
_KINDS = {
    "CUDAExecutionProvider": ["cuda"],
    "TensorrtExecutionProvider": ["cuda"],
    "VulkanExecutionProvider": ["vulkan"],
    "MetalExecutionProvider": ["metal"],
    "DmlExecutionProvider": ["directx", "vulkan"],
    "WebGpuExecutionProvider": ["vulkan", "metal", "directx"],
    "OpenCLExecutionProvider": ["opencl"],
    "CPUExecutionProvider": ["cpu"],
}
NAMES = {kinds[0]: name for name, kinds in reversed(_KINDS.items())}


def get_available_providers() -> list[str]:
    """The best comes first. GPU drivers that run on the CPU are left out."""
    kinds = {device.kind for device in registry.devices() if not device.is_software}
    return [name for name, own in _KINDS.items() if kinds.intersection(own)]


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_device() -> str:
    return "CPU" if get_available_providers() == [NAMES["cpu"]] else "GPU"


def choose_devices(
    providers: str | Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> list[registry.Device]:
    """A missing provider is a warning, or an error if none is left."""
    providers = [providers] if isinstance(providers, str) else providers or [NAMES["cpu"]]
    options = [options] if isinstance(options, Mapping) and options else options
    if options and len(options) != len(providers):
        raise ArgumentError("expected as many provider_options as providers, if any")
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
        warnings.warn(reason, stacklevel=4)
    # As in ONNX Runtime, the CPU takes the nodes that no provider can run.
    return list(dict.fromkeys([*registry.choose(found), *registry.choose("cpu")]))


def _device_name(provider: str, settings: Mapping[str, Any]) -> str:
    if (kinds := _KINDS.get(provider)) is None:
        raise DeviceError(f"abut has only {list(_KINDS)}")
    number = (settings or {}).get("device_id", 0)
    return registry.choose([x if x == "cpu" else f"{x}:{number}" for x in kinds])[0].name
