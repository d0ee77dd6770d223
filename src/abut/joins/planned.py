"""The planned path on the host: walk the inputs, find the program, launch it.

Until the policy finds that compiling and planning repay, a join is declined, and the
caller has NumPy or PyTorch do the work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.backends.interface import Place
from abut.compute.move.lowering import dense_step
from abut.interop import casts, result_pool, walk
from abut.interop.headers import Headers, overlaps
from abut.interop.host import byte_strides, is_torch_recording
from abut.interop.native import Readers, load_guest, load_measure, load_walk
from abut.interop.storage import as_result
from abut.ir.dtypes import DType, ForeignTypeError, loaded_torch
from abut.ir.forks import fork_lock, imported
from abut.ir.spec import Array, Quant, Shape
from abut.ir.step import Step
from abut.ir.view import Buffer, View
from abut.joins.inputs import are_plain
from abut.joins.policy import effort_of, policy
from abut.joins.quantized import with_quant
from abut.joins.request import Request, cast_types, has_odd_strides, resolve, spec_of
from abut.joins.steps import Operands, Slots, has_kernels, is_kernel_type, lower_join

if TYPE_CHECKING:
    from abut.backends.cpu.backend import CpuBackend
    from abut.backends.cpu.program import CpuProgram

_WORD = np.dtype(np.int64)
_MEMORY, TABLE = (View(Buffer(0), 0, (), (), _WORD) for _ in range(2))
_OPERANDS = Operands(_MEMORY, TABLE, Slots(walk.NULL, walk.WHOLE, walk.FIRST_PART))
PLACES = {TABLE.buffer: Place(1), _MEMORY.buffer: Place(2)}


class _Prepared(NamedTuple):
    program: CpuProgram
    allocation: tuple[Shape, DType, Shape | None, int]  # the arguments of `result_pool.allocate`
    quant: Quant | None
    may_set_float_error: bool  # NumPy may find fault with a value that it casts


_Key = tuple[Request, type, bytes]


def try_join(request: Request, parts: tuple[Any, ...], whole: Any) -> Any:
    """The result, or None if the join is declined. `whole` is `out`, or what a split reads."""
    array_type = type(parts[0])
    is_torch = array_type is not np.ndarray
    if array_type not in policy.readers or (is_torch and is_torch_recording()):
        return None
    if request.dtype is not None and request.dtype.metadata is not None:  # keys ignore that
        return None
    rank, gradients = parts[0].ndim, is_torch and loaded_torch().is_grad_enabled()
    table = np.empty(walk.table_words(len(parts), rank), _WORD)
    found = policy.readers[array_type].walk(parts, whole, table, rank, gradients)
    if found is None:
        return None
    key = (request, array_type, found)
    try:
        ready = policy.programs.get(key) or _plan_if_due(key, parts, whole, table)
    except ForeignTypeError:
        return None
    if ready is None:
        return None
    program, allocation, quant, may_set_float_error = ready
    if may_set_float_error and casts.are_float_errors_handled():
        return None
    result = result_pool.allocate(*allocation) if whole is None else None
    program.launch(table.item(walk.OWN_ADDRESS), result, policy.readers[array_type].guest)
    if result is not None:
        whole = as_result(result) if is_torch else result
    return with_quant(whole, quant)


def load_readers_if_due(request: Request, parts: tuple[Any, ...]) -> bool:
    """Counts a join of plain arrays or tensors, and tells whether the kernels now take them."""
    if (array_type := type(parts[0])) in policy.readers or not are_plain(parts):
        return False
    if policy.repays_loading(request, parts):
        load_readers(array_type)
    return array_type in policy.readers


def load_readers(array_type: type) -> None:
    with fork_lock:
        if (
            array_type not in policy.readers
            and (read := load_walk(array_type))
            and (measure := load_measure(array_type))
        ):
            # Now, since a small join does not wait for its kernel.
            cpu_backend().prepare([dense_step(TABLE, 1, cpu_backend().target)], PLACES)
            policy.readers[array_type] = Readers(
                read, measure, None if policy.is_forked else load_guest(array_type)
            )


def may_compile(steps: Iterable[Step], spent: int) -> bool:
    """The effort `spent` counts towards the price of each kernel that is not compiled yet."""
    missing = (step.kernel for step in steps if not cpu_backend().is_compiled(step.kernel))
    return policy.repays(missing, spent, policy.compiling)


def _plan_if_due(key: _Key, parts: tuple[Any, ...], whole: Any, table: Array) -> _Prepared | None:
    request, _, found = key
    if overlaps(found) or (whole is not None and not math.prod(whole.shape)):
        return None
    nbytes, is_new = table.item(walk.TOTAL_BYTES), not policy.seen_before(key)
    spent = effort_of(request, parts, nbytes)
    if is_new and spent < policy.planning:
        return None
    headers = Headers.of_walk(found, parts, whole)
    # Before the rules see them: the walk does not tell one string or date type from another.
    if not all(map(is_kernel_type, headers.dtypes)):
        return None
    ready = _plan(key, headers, whole, spent if is_new else policy.compiling)
    return None if ready is None else policy.keep(key, ready, len(parts))


def _plan(key: _Key, headers: Headers, whole: Any, spent: int) -> _Prepared | None:
    request, array_type, _ = key
    join = resolve(request, headers, spec_of(whole), array_type is not np.ndarray)
    backend, output = cpu_backend(), join.output
    if not has_kernels(join, backend.target) or (
        array_type is not np.ndarray and has_odd_strides(request, join)
    ):
        return None
    strides = join.strides
    allocation = (output.shape, output.dtype, strides, output.nbytes)
    if whole is None:
        # A result that is too large to allocate should fail now, before the work of planning.
        result_pool.allocate(*allocation)
    else:
        strides = byte_strides(whole)
    steps = lower_join(request, join, strides, _OPERANDS, backend.target)
    if not may_compile(steps, spent):
        return None
    signals = array_type is np.ndarray and any(
        casts.may_set_float_error(source, output.dtype) for source in cast_types(join, request)
    )
    return _Prepared(backend.prepare(steps, PLACES), allocation, output.quant, signals)


@functools.cache
def cpu_backend() -> CpuBackend:
    backend: CpuBackend = imported("abut.backends.cpu.backend").CpuBackend()
    return backend
