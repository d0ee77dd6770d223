"""What a GPU cannot do, found before anything is compiled for it."""

from __future__ import annotations

from abut.compute.map.functions import demands
from abut.ir.dtypes import DType
from abut.ir.errors import DeviceError, UnsupportedError
from abut.ir.operations import Compute, Operation
from abut.ir.sizes import at_hand
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import Table

BINDING_SLACK = 1024  # a binding may have to start this far before what it is for


class Refusal(DeviceError, UnsupportedError):
    """Work that one device cannot do, though the next in a list may."""

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


class TypeRefusal(Refusal):
    """Work in a type that a device lacks. The CPU has every type."""


def check_type(dtype: DType, device: Target) -> None:
    if dtype.itemsize == 8 and not device.features >= {"int64", dtype.name.removeprefix("u")}:
        raise TypeRefusal(f"this {device.kind} device cannot compute with {dtype}")


def check_operation(work: Operation, device: Target) -> None:
    if not isinstance(work, Compute):
        return
    passing = work.source.dtype
    for chain in (work.before, work.after):
        dtypes, needs_library = demands(chain.formula, passing, *(x.dtype for x in chain.operands))
        for dtype in dtypes:
            check_type(dtype, device)
        if needs_library and "math library" not in device.features:
            raise TypeRefusal(f"a {device.kind} device has no exact form of this function")
        passing = chain.dtype(passing)


def check_step(step: Step, device: Target) -> None:
    for view in step.views():
        if not isinstance(view.buffer, Table):
            check_type(view.dtype, device)
            low, high = view.reach()
            if high - low > device.binding_bytes - BINDING_SLACK // 2:
                raise Refusal(
                    f"a tensor reaches over {at_hand(high - low):,} bytes; "
                    f"this {device.kind} device binds {device.binding_bytes:,}"
                )


def check_arena(nbytes: int, device: Target) -> None:
    if 0 < device.block_bytes < nbytes:
        raise Refusal(
            f"a run needs {at_hand(nbytes):,} bytes in one piece; "
            f"this {device.kind} device allows {device.block_bytes:,}"
        )
