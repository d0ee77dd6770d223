"""Plain copies of dense inputs of one type, which need no plan: measure, allocate, launch.

Most joins are such, and a mid-sized one has a microsecond to spare if it is to beat NumPy. So this
is written for speed. Whatever it declines, the general path joins or finds fault with.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import empty, ndarray

from abut.compute.move.choice import WOVEN_ROW_BYTES, are_shuffled
from abut.compute.move.lowering import dense_step
from abut.interop.host import as_tensor, is_torch_recording, mark_written
from abut.interop.pool import LEAST_BYTES, allocate
from abut.ir.dtypes import DType, ForeignTypeError, loaded_torch, numpy_dtype
from abut.ir.errors import ArgumentError
from abut.ir.spec import Shape, Spec
from abut.joins import compiled, effort
from abut.joins.compiled import readers
from abut.joins.request import Request, plain_request, stored_fill
from abut.joins.steps import is_kernel_type

if TYPE_CHECKING:
    from abut.backends.cpu.program import CpuProgram

# PyTorch's own join of so little takes less time than a launch and its checks.
TINY_TENSOR_BYTES, _TINY_TENSOR_COUNT = 4 << 10, 8
_SMALL_BYTES = 128 << 10  # such a join waits for the compiler only if it keeps coming
_PLANNED_BYTES = 64 << 10  # from here up, a kernel for the very widths may repay a plan
_AT_ONCE_BYTES = LEAST_BYTES  # of arrays that the routine which measures them also joins

# By the arrays' or tensors' type, the bits in the result's size, and whether the join pads.
_programs: dict[tuple[Any, int, bool], tuple[DType, CpuProgram]] = {}


class Signature(NamedTuple):
    """Tells whether dense inputs are those of a plan."""

    shape: Shape
    dtype: DType
    edges: bytes

    @staticmethod
    def of(inputs: Sequence[Spec], output: Spec, axis: int) -> Signature | None:
        if not 0 < output.nbytes <= sys.maxsize:
            return None
        edges = np.cumsum([0, *(one.nbytes for one in inputs)]) // math.prod(output.shape[:axis])
        return Signature(output.shape, output.dtype, edges.tobytes())

    def admits(self, shape: Shape, dtype: DType) -> bool:
        """Of the output. The edges are compared as they are measured."""
        return shape == self.shape and dtype == self.dtype


def try_join(
    arrays: Any,
    axis: int,
    stacks: bool,
    out: Any,
    fill: int | None = None,
    signature: Signature | None = None,
) -> Any:
    """The result, or None. `fill` is the bits of an element that pads each input at its end."""
    if (type(arrays) is not list and type(arrays) is not tuple) or not (parts := tuple(arrays)):
        return None
    if (kind := type(parts[0])) not in readers:
        return None
    torch: Any = None if kind is ndarray else loaded_torch()
    if (
        torch and torch.compiler.is_dynamo_compiling()
    ):  # as `is_torch_compiling`, with one call less
        return None
    gradients, at_once = torch and torch.is_grad_enabled(), _AT_ONCE_BYTES
    edges = signature and signature.edges
    found = readers[kind].measure(parts, axis, stacks, out, fill, edges, at_once, gradients)
    if found is None:
        return None
    if type(found) is ndarray:  # joined already
        return found if not signature or signature.admits(found.shape, found.dtype) else None
    table, address, shape, nbytes, widest = found
    is_tiny = torch and nbytes < TINY_TENSOR_BYTES and len(parts) <= _TINY_TENSOR_COUNT
    if is_tiny and out is None and fill is None and not signature:
        return (torch.stack if stacks else torch.cat)(parts, axis).contiguous()
    key = (parts[0].dtype, nbytes.bit_length(), fill is not None)
    if (ready := _programs.get(key) or _prepare(*key)) is None:
        return None
    dtype, program = ready
    if signature and not signature.admits(shape, dtype):
        return None
    if torch:
        if is_torch_recording():
            return None
        if out is not None:
            mark_written(out)
    elif out is not None and not out.flags.writeable:
        return None

    may_weave = nbytes >= _PLANNED_BYTES and widest < WOVEN_ROW_BYTES and fill is None
    if may_weave and nbytes > widest * len(parts) and _are_shuffled(table[-8 * (len(parts) + 1) :]):
        request = plain_request("stack" if stacks else "concatenate", axis)
        if (result := compiled.try_join(request, parts, out, can_wait=True)) is not None:
            return result
    if out is not None:
        program.launch(address)
        return out
    if torch and nbytes < LEAST_BYTES:
        tensor = parts[0].new_empty(*shape)  # which, unlike one on an array, can grow in place
        program.launch(address, tensor.data_ptr())
        return tensor
    result = empty(shape, dtype) if nbytes < LEAST_BYTES else allocate(shape, dtype, None, nbytes)
    program.launch(address, result)
    return as_tensor(result) if torch else result


def try_request(request: Request, parts: tuple[Any, ...], out: Any) -> Any:
    """`try_join`, if the options leave it a plain copy, or a stack that is padded at the end."""
    stacks = request.kind == "stack"
    if request.pad is None:
        return try_join(parts, request.axis, stacks, out) if request.is_copy else None
    if not (stacks and request.pad == "end" and type(parts[0]) in readers):
        return None
    bits = _fill_bits(request, parts[0].dtype)
    return None if bits is None else try_join(parts, request.axis, stacks, out, bits)


@functools.lru_cache(32)
def _are_shuffled(edges: bytes) -> bool:
    """`edges` say where each part starts in a row of the output, and where the last one ends."""
    return are_shuffled(np.diff(np.frombuffer(edges, np.int64)).tolist())


def _prepare(given: Any, size_bits: int, pads: bool) -> tuple[DType, CpuProgram] | None:
    if (dtype := _kernel_type(given)) is None:
        return None
    backend = compiled.cpu_backend()
    step = dense_step(compiled.TABLE, 1 << size_bits, dtype.itemsize * pads, backend.target)
    if 1 << size_bits <= _SMALL_BYTES and not compiled.may_compile([step], effort.SMALL):
        return None
    program = backend.prepare([step], compiled.PLACES)
    return _programs.setdefault((given, size_bits, pads), (dtype, program))


@functools.lru_cache
def _fill_bits(request: Request, given: Any) -> int | None:
    dtype, fill, is_copy = _kernel_type(given), request.fill, request._replace(pad=None).is_copy
    if dtype is None or fill is None or dtype.itemsize > 8 or not is_copy:
        return None
    try:
        return int(stored_fill(fill.value, dtype, None).view(f"i{dtype.itemsize}"))
    except ArgumentError:
        return None  # the other inputs may promote the type to one that holds it


def _kernel_type(given: Any) -> DType | None:
    try:
        dtype = numpy_dtype(given)
    except ForeignTypeError:
        return None
    return dtype if is_kernel_type(dtype) else None
