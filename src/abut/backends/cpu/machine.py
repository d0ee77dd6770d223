"""What the operating system says of the cores and caches that this process may use."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path

from abut.core.errors import DeviceError

MOST_THREADS = 256
_LEGACY_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def thread_count(requested: int | None = None) -> int:
    """`requested`, else `ABUT_NUM_THREADS`, else the cores that affinity and quota allow."""
    setting = os.environ.get("ABUT_NUM_THREADS") if requested is None else str(requested)
    if not setting:
        return min(allowed_cores(), MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        name = "ABUT_NUM_THREADS" if requested is None else "threads"
        raise DeviceError(f"{name} is {setting!r}; expected a number from 1 to {MOST_THREADS}")
    return int(setting)


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    quotas = [text.split() for text in control_group_settings("cpu.max")]
    legacy = Path("/sys/fs/cgroup/cpu")
    quotas.append([_read(legacy / f"cpu.cfs_{name}_us") for name in ("quota", "period")])
    for quota, period in quotas:
        if quota.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def available_bytes() -> int:
    """The memory that this process could still take, within its control group's limit."""
    import psutil  # slow to import, and a small join never asks

    limits = [*control_group_settings("memory.max"), _read(_LEGACY_MEMORY_LIMIT)]
    return min([psutil.virtual_memory().available, *map(int, filter(str.isdecimal, limits))])


def control_group_settings(name: str) -> list[str]:
    """A setting of this process's control group, and of each group above it that has one."""
    own = Path(_read(Path("/proc/self/cgroup")).rpartition("0::/")[2])
    texts = (_read("/sys/fs/cgroup" / group / name) for group in (own, *own.parents))
    return [text for text in texts if text]


@functools.cache
def cache_bytes(level: int, typical: int) -> int:
    """The size of one level of cache. Only Linux tells it; elsewhere `typical` has to serve."""
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "level") == str(level) and size.endswith("K"):
            return int(size[:-1]) << 10
    return typical


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
