"""Joins of host arrays by generated kernels: walk the inputs, look up the program, launch it.

Compiling and planning are investments, which a join makes only when they are likely to repay.
Until then the functions here decline it, and the caller has NumPy or PyTorch do the work.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from abut.arrays import pool
from abut.arrays.headers import Headers, Walk, address_of, load_walk, overlaps
from abut.arrays.host import as_tensor, byte_strides, is_torch_recording, loaded_torch
from abut.backends.interface import Place
from abut.core.errors import DTypeError
from abut.core.spec import DType, Quant, Shape
from abut.core.view import Buffer, View, dense_strides
from abut.joins import direct
from abut.joins.quantized import Quantized
from abut.joins.request import Request, resolve
from abut.joins.steps import Operands, has_kernels, lower_join
from abut.kernels.moves import walk

if TYPE_CHECKING:
    from abut.backends.cpu.backend import CpuBackend, CpuProgram

# Effort is what a join costs NumPy, as the bytes of a plain copy that takes as long.
WAKING_EFFORT = 16 << 20  # spent in all before LLVM is loaded
PLANNING_EFFORT = 8 << 20  # of one join, to be planned the first time that its shapes are seen
COMPILING_EFFORT = 64 << 20  # spent on joins seen once, before a kernel is compiled for them
_CALL_EFFORT, _INPUT_EFFORT, _ROW_EFFORT = 512 << 10, 8 << 10, 256

_MOST_KEPT_WEIGHT = 1 << 18  # of programs; each weighs its inputs and `_PROGRAM_WEIGHT`
_PROGRAM_WEIGHT = 512
_MOST_SEEN = 4096

_WORD = np.dtype(np.int64)
_MEMORY, _TABLE = (View(Buffer(0), 0, (), (), _WORD) for _ in range(2))
_OPERANDS = Operands(_MEMORY, _TABLE, walk.NULL, walk.WHOLE, walk.FIRST_PART)
_PLACES = {_TABLE.buffer: Place(0), _MEMORY.buffer: Place(1)}


class _Ready(NamedTuple):
    program: CpuProgram
    allocation: tuple[Shape, DType, Shape, int]  # the arguments of `pool.allocate`
    quant: Quant | None


_walks: dict[type, Walk] = {}
_programs: dict[tuple[Request, type, bytes], _Ready] = {}
_seen: set[int] = set()
_spent: collections.Counter[Hashable] = collections.Counter()


def join(request: Request, parts: tuple[Any, ...], whole: Any) -> Any:
    """The result, or None if the join is declined. `whole` is `out`, or what a split reads."""
    kind = type(parts[0])
    if (read := _walks.get(kind)) is None:
        return None
    attribute = None
    if kind is not np.ndarray:
        if is_torch_recording():
            return None
        attribute = "requires_grad" if loaded_torch().is_grad_enabled() else None
    rank = parts[0].ndim
    table = np.empty(walk.table_words(len(parts), rank), _WORD)
    if (found := read(parts, whole, table, rank, attribute)) is None:
        return None
    key = (request, kind, found)
    ready = _programs.get(key) or _prepare(key, parts, whole, table.item(walk.TOTAL_BYTES))
    if ready is None:
        return None
    if whole is None:
        whole = pool.allocate(*ready.allocation)
        table[walk.WHOLE] = address_of(whole)
        if kind is not np.ndarray:
            whole = as_tensor(whole)
    ready.program.launch(table.item(walk.OWN_ADDRESS))
    return whole if ready.quant is None else Quantized(whole, ready.quant)


def wake(request: Request, parts: tuple[Any, ...]) -> bool:
    """Counts a join of plain arrays or tensors, and tells whether `join` now takes their kind."""
    kind: Any = type(parts[0])
    if kind in _walks:
        return False
    nbytes = sum(math.prod(part.shape) * part.itemsize for part in parts)
    if not _repays([kind], _effort(request, parts, nbytes), WAKING_EFFORT):
        return False
    if read := load_walk(kind):
        _walks[kind] = read
    return read is not None


def _prepare(
    key: tuple[Request, type, bytes], parts: tuple[Any, ...], whole: Any, nbytes: int
) -> _Ready | None:
    request, kind, found = key
    effort, repeated = _effort(request, parts, nbytes), hash(key) in _seen
    if len(_seen) >= _MOST_SEEN:
        _seen.clear()
    _seen.add(hash(key))
    if (not repeated and effort < PLANNING_EFFORT) or overlaps(found):
        return None
    try:
        headers = Headers.of_walk(found, parts, whole)
    except DTypeError:  # a type that only PyTorch has
        return None
    join = resolve(request, headers, direct.spec_of(whole), kind is not np.ndarray)
    backend, output = _backend(request.threads), join.output
    if not has_kernels(join, backend.target):
        return None
    strides = dense_strides(output.shape, output.dtype.itemsize, join.order)
    if whole is not None:
        strides = byte_strides(whole)
    else:
        pool.allocate(output.shape, output.dtype, strides, output.nbytes)  # fails before planning
    steps = lower_join(request, join, strides, _OPERANDS, backend.target)
    missing = [step.kernel for step in steps if not backend.is_compiled(step.kernel)]
    if not repeated and not _repays(missing, effort, COMPILING_EFFORT):
        return None

    allocation = (output.shape, output.dtype, strides, output.nbytes)
    weight = len(parts) + _PROGRAM_WEIGHT
    ready = _Ready(backend.prepare(steps, _PLACES), allocation, output.quant)
    _spent["weight"] += weight
    if _spent["weight"] > _MOST_KEPT_WEIGHT:
        _programs.clear()
        _spent["weight"] = weight
    _programs[key] = ready
    return ready


def _effort(request: Request, parts: tuple[Any, ...], nbytes: int) -> int:
    """NumPy pays for each call, each input, each row that it copies and each conversion."""
    first = parts[0]
    rank = first.ndim + (request.kind == "stack")
    rows = math.prod(first.shape[: request.axis % max(rank, 1)])
    passes = 16 if request.quants else 4 if request.dtype is not None or request.order == "C" else 1
    return _CALL_EFFORT + nbytes * passes + len(parts) * (_INPUT_EFFORT + rows * _ROW_EFFORT)


def _repays(investments: list[Any], effort: int, price: int) -> bool:
    """Whether going without each of `investments` has by now cost its price."""
    _spent.update(dict.fromkeys(investments, effort))
    return all(_spent[one] >= price for one in investments)


@functools.cache
def _backend(threads: int | None) -> CpuBackend:
    from abut.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)
