"""Joins of host arrays by generated kernels: walk the inputs, find the program, launch it.

Compiling and planning are investments, which a join makes only when they are likely to repay.
Until then the functions here decline it, and the caller has NumPy or PyTorch do the work.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.arrays import pool
from abut.arrays.headers import Headers, overlaps
from abut.arrays.host import (
    ForeignTypeError,
    as_tensor,
    byte_strides,
    is_plain_tensor,
    is_torch_recording,
    loaded_torch,
    numpy_dtype,
)
from abut.arrays.walks import Measure, Walk, load_measure, load_walk
from abut.backends.interface import Place
from abut.core.spec import Array, DType, Quant, Shape
from abut.core.step import Step
from abut.core.view import Buffer, View, dense_strides
from abut.joins import direct
from abut.joins.quantized import Quantized
from abut.joins.request import Request, resolve
from abut.joins.steps import Operands, Slots, has_kernels, lower_join
from abut.kernels.moves import walk
from abut.lowering.moves import dense_step

if TYPE_CHECKING:
    from abut.backends.cpu.backend import CpuBackend, CpuProgram

# Effort is what a join costs NumPy, as the bytes of a plain copy that takes as long.
WAKING_EFFORT = 16 << 20  # spent in all, before LLVM is loaded
COMPILING_EFFORT = 64 << 20  # spent on joins seen once, before a kernel is compiled for them
PLANNING_EFFORT = 16 << 20  # of one join, for it to be planned at first sight
SMALL_EFFORT = COMPILING_EFFORT // 16  # of a small join that goes without its kernel
ROW_EFFORT, INPUT_EFFORT = 256, 8 << 10
_CALL_EFFORT = 512 << 10
_LOOP_EFFORT = WAKING_EFFORT // 2  # of a join that has come before, and so will come again
_ASSIGNMENT_EFFORT = 128 << 10  # of an input that Python has to place

_MOST_SEEN = 4096
_MOST_KEPT_WEIGHT, _PROGRAM_WEIGHT = 1 << 18, 512  # a program weighs that, and 1 for each input

_WORD = np.dtype(np.int64)
_MEMORY, _TABLE = (View(Buffer(0), 0, (), (), _WORD) for _ in range(2))
_OPERANDS = Operands(_MEMORY, _TABLE, Slots(walk.NULL, walk.WHOLE, walk.FIRST_PART))
_PLACES = {_TABLE.buffer: Place(1), _MEMORY.buffer: Place(2)}


class Readers(NamedTuple):
    walk: Walk
    measure: Measure


class _Ready(NamedTuple):
    program: CpuProgram
    allocation: tuple[Shape, DType, Shape | None, int]  # the arguments of `pool.allocate`
    quant: Quant | None = None


_Key = tuple[Request, type, bytes]
readers: dict[type, Readers] = {}  # for each kind of array that the kernels take by now
_programs: dict[_Key, _Ready] = {}
_seen: set[int] = set()  # the hashes of keys
_spent: collections.Counter[Hashable] = collections.Counter()


def join(request: Request, parts: tuple[Any, ...], whole: Any, can_wait: bool = False) -> Any:
    """The result, or None if the join is declined. `whole` is `out`, or what a split reads.

    A caller that `can_wait` has a kernel of its own for a join that comes only once.
    """
    kind = type(parts[0])
    tensors = kind is not np.ndarray
    if kind not in readers or (tensors and is_torch_recording()):
        return None
    rank, gradients = parts[0].ndim, tensors and loaded_torch().is_grad_enabled()
    table = np.empty(walk.table_words(len(parts), rank), _WORD)
    found = readers[kind].walk(parts, whole, table, rank, gradients)
    if found is None:
        return None
    key = (request, kind, found)
    try:
        ready = _programs.get(key) or _without_program(key, parts, whole, table, can_wait)
    except ForeignTypeError:
        return None
    if ready is None:
        return None
    program, allocation, quant = ready
    result = pool.allocate(*allocation) if whole is None else None
    program.launch(table.item(walk.OWN_ADDRESS), result)
    if result is not None:
        whole = as_tensor(result) if tensors else result
    return whole if quant is None else Quantized(whole, quant)


def wake(request: Request, parts: tuple[Any, ...]) -> bool:
    """Counts a join of plain arrays or tensors, and tells whether `join` now takes their kind."""
    kind: Any = type(parts[0])
    if kind in readers or (kind is not np.ndarray and not is_plain_tensor(parts[0])):
        return False
    nbytes = sum(math.prod(part.shape) * part.itemsize for part in parts)
    is_looping = nbytes >= pool.LEAST_BYTES and _comes_again((request, kind, nbytes))
    effort = _effort(request, parts, nbytes) + is_looping * _LOOP_EFFORT
    if not _repays([kind], effort, WAKING_EFFORT):
        return False
    if (read := load_walk(kind)) and (measure := load_measure(kind)):
        # Now, since a small join does not wait for its kernel.
        cpu_backend().prepare([dense_step(_TABLE, 1, 0, cpu_backend().target)], _PLACES)
        readers[kind] = Readers(read, measure)
    return kind in readers


def may_compile(steps: Iterable[Step], effort: int) -> bool:
    """`effort` counts towards the price of each kernel that is not compiled yet."""
    missing = (step.kernel for step in steps if not cpu_backend().is_compiled(step.kernel))
    return _repays(missing, effort, COMPILING_EFFORT)


def _without_program(
    key: _Key, parts: tuple[Any, ...], whole: Any, table: Array, can_wait: bool
) -> _Ready | None:
    request, _, found = key
    if overlaps(found):
        return None
    nbytes, is_new = table.item(walk.TOTAL_BYTES), not _comes_again(key)
    effort = nbytes if can_wait else _effort(request, parts, nbytes)
    if is_new and effort < PLANNING_EFFORT:
        return None
    headers = Headers.of_walk(found, parts, whole)
    ready = _plan(key, headers, whole, effort if is_new else COMPILING_EFFORT)
    return None if ready is None else _keep(key, ready, len(parts))


def _keep(key: _Key, ready: _Ready, inputs: int) -> _Ready:
    _spent["weight"] += inputs + _PROGRAM_WEIGHT
    if _spent["weight"] > _MOST_KEPT_WEIGHT:
        _programs.clear()
        _spent["weight"] = 0
    _programs[key] = ready
    return ready


def _plan(key: _Key, headers: Headers, whole: Any, effort: int) -> _Ready | None:
    request, kind, _ = key
    join = resolve(request, headers, direct.spec_of(whole), kind is not np.ndarray)
    backend, output = cpu_backend(), join.output
    if not has_kernels(join, backend.target):
        return None
    strides = dense_strides(output.shape, output.dtype.itemsize, join.order)
    # By its name, since the program also serves equal types that have other metadata.
    allocation = (output.shape, numpy_dtype(output.dtype.name), strides, output.nbytes)
    if whole is None:
        pool.allocate(*allocation)  # a result that cannot exist fails now, not after planning
    else:
        strides = byte_strides(whole)
    steps = lower_join(request, join, strides, _OPERANDS, backend.target)
    if not may_compile(steps, effort):
        return None
    return _Ready(backend.prepare(steps, _PLACES), allocation, output.quant)


def _effort(request: Request, parts: tuple[Any, ...], nbytes: int) -> int:
    """NumPy pays for each call, each input, each row that it copies and each conversion."""
    rank = parts[0].ndim + (request.kind == "stack")
    rows = math.prod(parts[0].shape[: request.axis % max(rank, 1)])
    passes = 32 if request.quants else 1 if request.is_copy else 4
    each = INPUT_EFFORT if request.is_plain else _ASSIGNMENT_EFFORT
    return _CALL_EFFORT + nbytes * passes + len(parts) * (each + rows * ROW_EFFORT)


def _comes_again(key: Hashable) -> bool:
    if hash(key) in _seen:
        return True
    if len(_seen) >= _MOST_SEEN:
        _seen.clear()
    _seen.add(hash(key))
    return False


def _repays(investments: Iterable[Hashable], effort: int, price: int) -> bool:
    """Whether going without each of `investments` has by now cost its price."""
    charges = dict.fromkeys(investments, effort)
    _spent.update(charges)
    return all(_spent[one] >= price for one in charges)


@functools.cache
def cpu_backend() -> CpuBackend:
    from abut.backends.cpu.backend import CpuBackend

    return CpuBackend()
