"""Finds the devices that are present, and opens them by name."""

from __future__ import annotations

import functools
import importlib
import platform
import re
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abut.backends.gpu import process
from abut.ir.errors import ArgumentError, DeviceError

if TYPE_CHECKING:
    from abut.backends.gpu.backend import Adapter, GpuBackend

_DRIVERS = {
    "cuda": "NVIDIA's driver, for the CUDA version of cuda-bindings",
    "vulkan": "a Vulkan driver (on Debian, mesa-vulkan-drivers or the vendor's)",
    "metal": "abut on macOS",
    "directx": "a DirectX 12 driver, on Windows",
    "opencl": "an OpenCL driver (on Debian, pocl-opencl-icd or the vendor's)",
}
_BY_WGPU = {"vulkan": "Vulkan", "metal": "Metal", "directx": "D3D12"}  # with its names for them
_SYSTEMS = {"metal": "darwin", "directx": "win32"}  # of the kinds that only one has
_KINDS = [kind for kind in _DRIVERS if _SYSTEMS.get(kind, sys.platform) == sys.platform]
_NAME = re.compile(rf"cpu|({'|'.join(_DRIVERS)})(?::([0-9]+))?")
_lock = threading.RLock()
_opened: dict[str, GpuBackend] = {}


@dataclass(frozen=True)
class Device:
    name: str  # such as "cpu" or "vulkan:0"
    description: str
    is_software: bool = False  # a GPU driver that runs on the CPU

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def devices() -> list[Device]:
    """Every device that is present. Within a kind, the most capable comes first."""
    return [_cpu(), *(device for kind in _KINDS for device in _of_kind(kind))]


def missing_devices() -> dict[str, str]:
    """For each kind of GPU of which there is none: why not, and what to install."""
    return {kind: reason for kind in _KINDS if isinstance(reason := _adapters(kind), str)}


def choose(wanted: str | Sequence[str]) -> list[Device]:
    """The device of a name, or those of a list that are present, in its order.

    A list passes over software drivers, unless it has nothing else.
    """
    names = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Sequence) else wanted
    if not names:
        raise ArgumentError("device is an empty list; expected at least one name")
    outcomes = [_find(name) for name in names]
    present = list(dict.fromkeys(one for one in outcomes if isinstance(one, Device)))
    if not present:
        raise DeviceError("; ".join(map(str, outcomes)))
    return [device for device in present if not device.is_software] or present


def open_gpu(name: str) -> GpuBackend:
    """The one back end of a GPU that `choose` has given."""
    process.check()
    with _lock:
        if name not in _opened:
            _opened[name] = _open(name)
        return _opened[name]


def _open(name: str) -> GpuBackend:
    kind, _, index = name.partition(":")
    adapters = _adapters(kind)
    if isinstance(adapters, str):
        raise DeviceError(adapters)
    return adapters[int(index)].open(name)


def _cpu() -> Device:
    return Device("cpu", f"{platform.machine()} processor")


def _find(name: object) -> Device | str:
    """The device, or why it is missing."""
    if not isinstance(name, str) or not (match := _NAME.fullmatch(name)):
        raise DeviceError(
            f"device is {name!r}; expected one of {['cpu', *_DRIVERS]}, "
            "or one of several such as 'vulkan:1'"
        )
    if name == "cpu":
        return _cpu()
    kind, index = match[1], int(match[2] or 0)
    if isinstance(adapters := _adapters(kind), str):
        return adapters
    if index < len(adapters) and adapters[index].obstacle:
        return adapters[index].obstacle
    found = {device.name: device for device in _of_kind(kind)}
    return found.get(f"{kind}:{index}", f"there is no device {name!r}; expected one of {[*found]}")


def _of_kind(kind: str) -> list[Device]:
    adapters = _adapters(kind)
    numbered = enumerate(() if isinstance(adapters, str) else adapters)
    return [
        Device(f"{kind}:{n}", one.description, one.is_software)
        for n, one in numbered
        if not one.obstacle
    ]


@functools.cache
def _adapters(kind: str) -> list[Adapter] | str:
    """What a kind's driver offers, or why it offers nothing."""
    process.claim()
    package = "vulkan" if kind in _BY_WGPU else kind
    with _lock:
        try:
            module = importlib.import_module(f"abut.backends.gpu.{package}")
            found: list[Adapter] = module.adapters(*([_BY_WGPU[kind]] if kind in _BY_WGPU else []))
        except ImportError as error:
            return f"{kind} needs a package ({error}): pip install 'abut[{package}]'"
    if found and all(adapter.obstacle for adapter in found):
        return found[0].obstacle
    return found or f"no {kind} device was found: install {_DRIVERS[kind]}"
