"""The fast path, for plain copies of dense inputs of one type: measure, allocate, launch.

Most joins are such, and a mid-sized one has a microsecond to spare if it is to beat NumPy. So this
needs no plan, and is written for speed. What it declines, another path joins or finds fault with.
"""

from __future__ import annotations

import functools
import math
import struct
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import empty, ndarray

from abut.compute.move.lowering import dense_step
from abut.interop.host import is_torch_recording, mark_written
from abut.interop.measure import narrow_widths
from abut.interop.result_pool import LEAST_BYTES, allocate
from abut.interop.storage import as_result
from abut.ir.dtypes import DType, ForeignTypeError, loaded_torch, numpy_dtype
from abut.ir.errors import ArgumentError
from abut.ir.spec import Shape, Spec
from abut.joins import planned
from abut.joins.policy import policy
from abut.joins.request import Request, stored_fill
from abut.joins.steps import is_kernel_type

if TYPE_CHECKING:
    from abut.backends.cpu.program import CpuProgram

_SMALL_BYTES = 128 << 10  # such a join waits for the compiler only if it keeps coming
_SMALL_JOINS = 16


class DenseSignature(NamedTuple):
    """Tells whether dense inputs are those of a plan."""

    shape: Shape
    dtype: DType
    edges: bytes

    @staticmethod
    def of(inputs: Sequence[Spec], output: Spec, axis: int) -> DenseSignature | None:
        if not 0 < output.nbytes <= sys.maxsize:
            return None
        edges = np.cumsum([0, *(one.nbytes for one in inputs)]) // math.prod(output.shape[:axis])
        return DenseSignature(output.shape, output.dtype, edges.tobytes())

    def admits(self, shape: Shape, dtype: DType) -> bool:
        """Of the output. The edges are compared as they are measured."""
        return shape == self.shape and dtype == self.dtype


def try_join(
    arrays: Any,
    axis: int | None,
    stacks: bool,
    out: Any,
    padding: bytes | None = None,
    signature: DenseSignature | None = None,
) -> Any:
    """The result, or None. `padding` is as `measure` takes it."""
    array_type = type((parts := tuple(arrays))[0])
    if (readers := policy.readers.get(array_type)) is None or not policy.has_fast_path:
        return None
    if type(axis) is not int and axis is not None:
        return None
    is_torch, edges = array_type is not ndarray, signature and signature.edges
    gradients = is_torch and loaded_torch().is_grad_enabled()
    found = readers.measure(parts, axis, stacks, out, padding, edges, policy.at_once, gradients)
    if type(found) is ndarray:  # joined already
        return found if not signature or signature.admits(found.shape, found.dtype) else None
    if found is None:
        return None
    _, address, shape, nbytes, pattern = found  # the first keeps the table alive
    key = (parts[0].dtype, nbytes.bit_length(), padding is not None, pattern)
    if (ready := policy.programs.get(key) or _prepare(*key)) is None:
        return None
    dtype, program = ready
    if (signature and not signature.admits(shape, dtype)) or (is_torch and is_torch_recording()):
        return None
    if out is not None:
        if is_torch:
            mark_written(out)
        elif not out.flags.writeable:
            return None
        program.launch(address, None, readers.guest)
        return out
    if nbytes >= LEAST_BYTES:
        program.launch(address, result := allocate(shape, dtype, None, nbytes), readers.guest)
        return as_result(result) if is_torch else result
    small: Any = parts[0].new_empty(shape) if is_torch else empty(shape, dtype)
    program.launch(address, small.data_ptr() if is_torch else small, readers.guest)
    return small


def try_request(request: Request, parts: tuple[Any, ...], out: Any) -> Any:
    """`join`, if the options leave it a plain copy, or a stack that is padded at one end."""
    stacks = request.stacks
    if request.pad is None:
        return try_join(parts, request.axis, stacks, out) if request.is_copy else None
    if not stacks or request.pad == "center" or type(parts[0]) not in policy.readers:
        return None
    padding = _padding(request, parts[0].dtype)
    return padding and try_join(parts, request.axis, stacks, out, padding)


def _prepare(
    given: Any, size_bits: int, pads: bool, pattern: int
) -> tuple[DType, CpuProgram] | None:
    """A kernel for the very widths of narrow rows, once it has been earned; or else for any."""
    if (dtype := _kernel_type(given)) is None:
        return None
    backend, nbytes = planned.cpu_backend(), 1 << size_bits
    widths = narrow_widths(pattern) if nbytes > policy.weaving else ()
    step = dense_step(planned.TABLE, nbytes, backend.target, dtype.itemsize * pads, widths)
    if widths and not planned.may_compile([step], nbytes):
        key = (given, size_bits, pads, 0)
        return policy.programs.get(key) or _prepare(*key)
    if nbytes <= _SMALL_BYTES and not planned.may_compile([step], policy.compiling // _SMALL_JOINS):
        return None
    ready = (dtype, backend.prepare([step], planned.PLACES))
    policy.keep((given, size_bits, pads, pattern), ready)
    return ready


@functools.lru_cache
def _padding(request: Request, given: Any) -> bytes | None:
    dtype, fill, is_copy = _kernel_type(given), request.fill, request._replace(pad=None).is_copy
    if dtype is None or fill is None or dtype.itemsize > 8 or not is_copy:
        return None
    multiple, *others = request.multiples or (1,)
    if request.pad not in ("start", "end") or others:
        return None
    try:
        bits = int(stored_fill(fill.value, dtype, None).view(f"i{dtype.itemsize}"))
    except ArgumentError:
        return None  # the other inputs may promote the type to one that holds it
    return struct.pack("3q", bits, request.pad == "start", multiple)


def _kernel_type(given: Any) -> DType | None:
    try:
        dtype = numpy_dtype(given)
    except ForeignTypeError:
        return None
    return dtype if is_kernel_type(dtype) else None
