"""What the operating system says of the cores and caches that this process may use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import struct
import sys
from pathlib import Path

from abut.ir.errors import ArgumentError
from abut.ir.forks import imported

MOST_THREADS = 256
_CACHE, _INSTRUCTIONS = 2, 1  # among the relations that Windows lists, and the types of cache
_CONTROL_GROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_count(requested: int | None = None) -> int:
    """`requested`, else `ABUT_NUM_THREADS`, else the cores that affinity and quota allow."""
    setting = os.environ.get("ABUT_NUM_THREADS") if requested is None else str(requested)
    if not setting:
        return min(allowed_cores(), MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        name = "ABUT_NUM_THREADS" if requested is None else "threads"
        raise ArgumentError(f"{name} is {setting!r}; expected a number from 1 to {MOST_THREADS}")
    return int(setting)


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    quotas = [text.split() for group in _own_groups() if (text := _read(group / "cpu.max"))]
    for group in _own_groups("cpu"):
        quotas.append([_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    for quota, period in quotas:
        if quota.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def available_bytes() -> int:
    """The memory that this process could still take, within its control group's limit."""
    psutil = imported("psutil")  # slow to import, and a small join never asks

    rooms = [_room(group, "memory.max", "memory.current", "") for group in _own_groups()]
    for group in _own_groups("memory"):
        rooms.append(_room(group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    return int(min(psutil.virtual_memory().available, *rooms))


def _room(group: Path, limit_file: str, usage_file: str, prefix: str) -> float:
    """What a control group has left. Its usage counts cached files, which it can give back."""
    if not (limit := _read(group / limit_file)).isdecimal():
        return math.inf
    counters = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    cached = sum(int(counters.get(prefix + name, 0)) for name in ("inactive_file", "active_file"))
    used = max(int(_read(group / usage_file) or 0) - cached, 0)
    return max(int(limit) - used, 0)


def _own_groups(controller: str = "") -> list[Path]:
    """The folders of this process's control group, and of each group above it.

    Version 1 has a tree for each controller, and version 2 has one without a name.
    """
    lines = (line.split(":", 2) for line in _read(_MEMBERSHIPS).splitlines())
    own = Path(next((path for _, names, path in lines if controller in names.split(",")), "/")[1:])
    return [_CONTROL_GROUPS / controller / group for group in (own, *own.parents)]


@functools.cache
def cache_bytes(level: int, typical: int) -> int:
    """The size of one level of data cache, or `typical` where the system does not tell it."""
    if sys.platform == "win32":
        return _windows_caches().get(level, typical)
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size")
        has_data = _read(cache / "type") != "Instruction"
        if _read(cache / "level") == str(level) and has_data and size.endswith("K"):
            return int(size[:-1]) << 10
    return typical


if sys.platform == "win32":

    def _windows_caches() -> dict[int, int]:
        """By level, from the system's list of SYSTEM_LOGICAL_PROCESSOR_INFORMATION."""
        listing, length = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong(1 << 16)
        if not ctypes.windll.kernel32.GetLogicalProcessorInformation(listing, ctypes.byref(length)):
            return {}
        entries = struct.iter_unpack("8xI4xB3xII4x", listing.raw[: length.value])
        return {
            level: nbytes
            for relation, level, nbytes, kind in entries
            if relation == _CACHE and kind != _INSTRUCTIONS and nbytes
        }


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
