"""ONNX Runtime's Python interface, over abut: `import abut.ort as ort`, or `abut.ort.install()`."""

from __future__ import annotations

from typing import Any

from abut.operators.in_numpy import set_seed
from abut.ort import errors
from abut.ort.binding import IOBinding
from abut.ort.descriptions import ModelMetadata, NodeArg
from abut.ort.installing import VERSION, install
from abut.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from abut.ort.providers import get_all_providers, get_available_providers, get_device
from abut.ort.session import InferenceSession
from abut.ort.values import OrtValue

__version__ = VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_version_string() -> str:
    return VERSION


def set_default_logger_severity(severity: int) -> None:
    """abut keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """abut keeps no log."""


def disable_telemetry_events() -> None:
    """abut sends none."""


def preload_dlls(*libraries: Any, **where: Any) -> None:
    """abut needs neither cuDNN nor CUDA's runtime library."""
