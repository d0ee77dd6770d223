"""When a join repays loading the compiler, compiling a kernel, or making a plan.

Effort is what a join costs NumPy, as the bytes of a plain copy that takes as long. An investment is
made once the joins that went without it have cost its price.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from abut.interop import pool
from abut.joins.request import Request

TINY = 192 << 10  # up to here a join is left to the library, and its effort is not counted
WAKING = 16 << 20  # spent in all, before LLVM is loaded
WAKING_TINY_JOINS = 1 << 15  # these save a microsecond each, and loading LLVM takes as long
COMPILING = 64 << 20  # spent on joins seen once, before a kernel is compiled for them
PLANNING = 16 << 20  # of one join, for it to be planned at first sight
SMALL = COMPILING // 16  # of a small join that goes without its kernel

_ROW, _INPUT, _CALL = 256, 8 << 10, 512 << 10
_LOOP = WAKING // 2  # of a join that has come before, and so will come again
_ASSIGNMENT = 128 << 10  # of an input that Python has to place
_MOST_SEEN = 4096

_seen: set[int] = set()
_spent: collections.Counter[Hashable] = collections.Counter()


def of_join(request: Request, parts: Sequence[Any], nbytes: int) -> int:
    """NumPy pays for each call, each input, each row that it copies and each conversion."""
    passes = 32 if request.quants else 1 if request.is_copy else 4
    placing = 0 if request.is_plain else len(parts) * _ASSIGNMENT
    return _CALL + nbytes * passes + placing + of_rows(parts, request.axis, request.kind == "stack")


def of_rows(parts: Sequence[Any], axis: int, stacks: bool) -> int:
    rows = math.prod(parts[0].shape[: axis % max(parts[0].ndim + stacks, 1)])
    return len(parts) * (_INPUT + rows * _ROW)


def repays_waking(request: Request, parts: Sequence[Any]) -> bool:
    """Counts a join that goes without the compiler."""
    kind: Any = type(parts[0])
    nbytes = sum(math.prod(part.shape) * part.itemsize for part in parts)
    is_looping = nbytes >= pool.LEAST_BYTES and comes_again((request, kind, nbytes))
    return repays([kind], of_join(request, parts, nbytes) + is_looping * _LOOP, WAKING)


def repays(investments: Iterable[Hashable], effort: int, price: int) -> bool:
    """Whether going without each of `investments` has by now cost its price."""
    charges = dict.fromkeys(investments, effort)
    _spent.update(charges)
    return all(_spent[one] >= price for one in charges)


def comes_again(key: Hashable) -> bool:
    """Whether the key has been here lately. A wrong answer costs only time."""
    if (sighting := hash(key)) in _seen:
        return True
    if len(_seen) >= _MOST_SEEN:
        _seen.clear()
    _seen.add(sighting)
    return False
