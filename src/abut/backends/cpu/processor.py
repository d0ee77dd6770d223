"""The processor that code is generated for."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import os
import sys
from dataclasses import dataclass

import llvmlite
import numpy as np

from abut.backends import cache
from abut.ir.errors import DeviceError
from abut.ir.forks import imported

_LIMITS = {
    "avx512vnni": ("cascadelake", "avx2,fma,f16c,avx512bw,avx512vnni"),
    "avxvnni": ("haswell", "avx2,fma,f16c,avxvnni"),
    "avx2": ("haswell", "avx2,fma,f16c"),
    "sse": ("x86-64", "sse2"),
}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # of Linux on x86-64
_CAPABILITIES, _DOT_PRODUCTS = 16, 1 << 20  # of Linux on Arm
_IDENTITY = (b"vendor_id", b"cpu family", b"model", b"stepping", b"flags")  # in /proc/cpuinfo


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]
    settings: str  # the features as LLVM takes them

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16

    @staticmethod
    def with_features(triple: str, name: str, features: str) -> Processor:
        enabled = features.split(",")
        return Processor(triple, name, frozenset(enabled), ",".join(f"+{one}" for one in enabled))


@functools.cache
def host_processor() -> Processor:
    """This machine's processor, or the older one that `ABUT_CPU_LIMIT` names."""
    triple, name, settings = json.loads(_description())
    features = frozenset(one[1:] for one in settings.split(",") if one.startswith("+"))
    if limit := os.environ.get("ABUT_CPU_LIMIT"):
        if limit not in _LIMITS or not features.issuperset(_LIMITS[limit][1].split(",")):
            raise DeviceError(
                f"ABUT_CPU_LIMIT is {limit!r}; expected one of {list(_LIMITS)} that the CPU has"
            )
        return Processor.with_features(triple, *_LIMITS[limit])
    if "amx-int8" in features and not _may_use_tiles():
        features -= {"amx-int8", "amx-bf16"}
    if triple.startswith(("aarch64", "arm64")) and _has_dot_products():
        features, settings = features | {"dotprod"}, f"{settings},+dotprod".lstrip(",")
    return Processor(triple, name, features, settings)


def _has_dot_products() -> bool:
    """LLVM does not list Arm's among the host's features. All of Apple's processors have them."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_CAPABILITIES)) & _DOT_PRODUCTS)
    return sys.platform == "darwin"


def _may_use_tiles() -> bool:
    """Linux saves AMX's registers only for a process that has asked."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*words)


def _description() -> bytes:
    """LLVM's. It is cached where the system tells processors apart, to spare loading LLVM."""

    def ask() -> bytes:
        return json.dumps(imported("abut.backends.cpu.llvm").describe_host()).encode()

    try:
        with open("/proc/cpuinfo", "rb") as file:
            first = itertools.takewhile(bytes.strip, file)
            lines = [line for line in first if line.startswith(_IDENTITY)]
    except OSError:
        return ask()
    if not any(line.startswith(b"flags") for line in lines):
        return ask()
    # NumPy asks the processor itself, which under an emulator is not the system's.
    seen = np.show_config(mode="dicts")["SIMD Extensions"]
    return cache.compiled(f"{lines} {seen}", f"llvmlite {llvmlite.__version__}", ask)
