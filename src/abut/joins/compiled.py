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
)
from abut.arrays.walks import Walk, first_field, load_walk
from abut.backends.interface import Place
from abut.core.spec import Array, DType, Quant, Shape
from abut.core.view import Buffer, View, dense_strides
from abut.joins import dense, direct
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
ROW_EFFORT, INPUT_EFFORT = 256, 8 << 10
_CALL_EFFORT = 512 << 10
_ASSIGNMENT_EFFORT = 128 << 10  # of an input that Python has to place

DENSE_SIGHTINGS = 8  # after which even dense inputs get a plan, if that saves editing the table

_MOST_SEEN = 4096
_MOST_KEPT_WEIGHT, _PROGRAM_WEIGHT = 1 << 18, 512  # a program weighs that, and 1 for each input

_WORD = np.dtype(np.int64)
_MEMORY, _TABLE = (View(Buffer(0), 0, (), (), _WORD) for _ in range(2))
_OPERANDS = Operands(_MEMORY, _TABLE, Slots(walk.NULL, walk.WHOLE, walk.FIRST_PART))
_PLACES = {_TABLE.buffer: Place(0), _MEMORY.buffer: Place(1)}


class _Ready(NamedTuple):
    program: CpuProgram
    allocation: tuple[Shape, DType, Shape | None, int]  # the arguments of `pool.allocate`
    quant: Quant | None = None


_Key = tuple[Request, type, bytes]
_walks: dict[type, Walk] = {}
_programs: dict[_Key, _Ready] = {}
_sightings: dict[int, int] = {}  # by the hash of a key
_spent: collections.Counter[Hashable] = collections.Counter()


def join(request: Request, parts: tuple[Any, ...], whole: Any) -> Any:
    """The result, or None if the join is declined. `whole` is `out`, or what a split reads."""
    kind = type(parts[0])
    tensors, read = kind is not np.ndarray, _walks.get(kind)
    if read is None or (tensors and is_torch_recording()):
        return None
    rank = parts[0].ndim
    table = np.empty(walk.table_words(len(parts), rank), _WORD)
    found = read(parts, whole, table, rank, tensors and loaded_torch().is_grad_enabled())
    if found is None:
        return None
    key = (request, kind, found)
    try:
        ready = _programs.get(key) or _without_program(key, parts, whole, table)
    except ForeignTypeError:
        return None
    if ready is None:
        return None
    program, allocation, quant = ready
    if whole is None:
        whole = pool.allocate(*allocation)
        table[walk.WHOLE] = first_field(whole)
        if tensors:
            whole = as_tensor(whole)
    program.launch(table.item(walk.OWN_ADDRESS))
    return whole if quant is None else Quantized(whole, quant)


def wake(request: Request, parts: tuple[Any, ...]) -> bool:
    """Counts a join of plain arrays or tensors, and tells whether `join` now takes their kind."""
    kind: Any = type(parts[0])
    if kind in _walks or (kind is not np.ndarray and not is_plain_tensor(parts[0])):
        return False
    nbytes = sum(math.prod(part.shape) * part.itemsize for part in parts)
    if not _repays([kind], _effort(request, parts, nbytes), WAKING_EFFORT):
        return False
    if read := load_walk(kind):
        _walks[kind] = read
    return read is not None


def _without_program(key: _Key, parts: tuple[Any, ...], whole: Any, table: Array) -> _Ready | None:
    request, _, found = key
    if overlaps(found):
        return None
    if len(_sightings) >= _MOST_SEEN:
        _sightings.clear()
    sightings = _sightings[hash(key)] = _sightings.get(hash(key), 0) + 1
    simple = dense.recognise(request, parts[0], whole, table)
    if simple is not None and (sightings < DENSE_SIGHTINGS or not simple.edits_table):
        simple.edit(table)
        nbytes, fill_size = simple.nbytes, 0 if simple.fill is None else simple.dtype.itemsize
        program = _dense_program(nbytes.bit_length(), fill_size)
        shortcut = _Ready(program, (simple.shape, simple.dtype, None, nbytes))
        return shortcut if simple.edits_table else _keep(key, shortcut, len(parts))

    effort = _effort(request, parts, table.item(walk.TOTAL_BYTES))
    if sightings == 1 and effort < PLANNING_EFFORT:
        return None
    headers = Headers.of_walk(found, parts, whole)
    ready = _plan(key, headers, whole, effort if sightings == 1 else COMPILING_EFFORT)
    return None if ready is None else _keep(key, ready, len(parts))


def _keep(key: _Key, ready: _Ready, inputs: int) -> _Ready:
    _spent["weight"] += inputs + _PROGRAM_WEIGHT
    if _spent["weight"] > _MOST_KEPT_WEIGHT:
        _programs.clear()
        _spent["weight"] = 0
    _programs[key] = ready
    return ready


@functools.cache
def _dense_program(size_bits: int, fill_size: int) -> CpuProgram:
    step = dense_step(_TABLE, 1 << size_bits, fill_size, _backend().target)
    return _backend().prepare([step], _PLACES)


def _plan(key: _Key, headers: Headers, whole: Any, effort: int) -> _Ready | None:
    """`effort` counts towards the price of any kernel that is not compiled yet."""
    request, kind, _ = key
    join = resolve(request, headers, direct.spec_of(whole), kind is not np.ndarray)
    backend, output = _backend(), join.output
    if not has_kernels(join, backend.target):
        return None
    strides = dense_strides(output.shape, output.dtype.itemsize, join.order)
    allocation = (output.shape, output.dtype, strides, output.nbytes)
    if whole is None:
        pool.allocate(*allocation)  # a result that cannot exist fails now, not after planning
    else:
        strides = byte_strides(whole)
    steps = lower_join(request, join, strides, _OPERANDS, backend.target)
    missing = (step.kernel for step in steps if not backend.is_compiled(step.kernel))
    if not _repays(missing, effort, COMPILING_EFFORT):
        return None
    return _Ready(backend.prepare(steps, _PLACES), allocation, output.quant)


def _effort(request: Request, parts: tuple[Any, ...], nbytes: int) -> int:
    """NumPy pays for each call, each input, each row that it copies and each conversion."""
    rank = parts[0].ndim + (request.kind == "stack")
    rows = math.prod(parts[0].shape[: request.axis % max(rank, 1)])
    passes = 32 if request.quants else 1 if request.is_copy else 4
    each = INPUT_EFFORT if request.is_plain else _ASSIGNMENT_EFFORT
    return _CALL_EFFORT + nbytes * passes + len(parts) * (each + rows * ROW_EFFORT)


def _repays(investments: Iterable[Hashable], effort: int, price: int) -> bool:
    """Whether going without each of `investments` has by now cost its price."""
    charges = dict.fromkeys(investments, effort)
    _spent.update(charges)
    return all(_spent[one] >= price for one in charges)


@functools.cache
def _backend() -> CpuBackend:
    from abut.backends.cpu.backend import CpuBackend

    return CpuBackend()
