"""Fast tensor joins, and ONNX networks whose joins copy nothing."""

from typing import TYPE_CHECKING, Any

from abut.backends.registry import Device, devices
from abut.interop.device import DeviceArray
from abut.interop.result_pool import release_memory
from abut.ir.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    ModelError,
    ShapeError,
    UnsupportedError,
)
from abut.ir.forks import imported
from abut.ir.spec import Quant, Spec
from abut.joins.collation import collate
from abut.joins.copies import ascontiguousarray, repeat, tile
from abut.joins.devices import to_device
from abut.joins.functions import (
    assemble,
    cat,
    column_stack,
    concatenate,
    dstack,
    hstack,
    stack,
    vstack,
)
from abut.joins.growing import Growing
from abut.joins.plans import Plan, plan
from abut.joins.quantized import Quantized
from abut.joins.splits import split, unstack
from abut.model.collector import paused_collector

if TYPE_CHECKING:
    from abut.frontends.builder.graph import Graph
    from abut.interop.store import MemoryWarning
    from abut.model.model import FallbackWarning, Model, load
    from abut.model.stream import Stream

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "DTypeError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "Error",
    "FallbackWarning",
    "Graph",
    "Growing",
    "MemoryWarning",
    "Model",
    "ModelError",
    "Plan",
    "Quant",
    "Quantized",
    "ShapeError",
    "Spec",
    "Stream",
    "UnsupportedError",
    "ascontiguousarray",
    "assemble",
    "cat",
    "collate",
    "column_stack",
    "concat",
    "concatenate",
    "devices",
    "dstack",
    "hstack",
    "load",
    "plan",
    "release_memory",
    "repeat",
    "split",
    "stack",
    "tile",
    "to_device",
    "unstack",
    "vstack",
]

concat = concatenate

# These need ONNX, which takes far longer to import than a join takes to run.
_LAZY = {
    "FallbackWarning": "abut.model.model",
    "Graph": "abut.frontends.builder.graph",
    "MemoryWarning": "abut.interop.store",
    "Model": "abut.model.model",
    "Stream": "abut.model.stream",
    "load": "abut.model.model",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'abut' has no attribute {name!r}")
    with paused_collector():
        globals()[name] = value = getattr(imported(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
