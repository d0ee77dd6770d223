"""Casts that can go wrong: those that NumPy reports, and those that change an integer."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from abut.ir.dtypes import DType, is_number
from abut.ir.spec import Array

_PIECE_ELEMENTS = 1 << 16


def may_set_float_error(source: DType, target: DType) -> bool:
    """Whether NumPy may report an overflow, an underflow or an invalid value in the cast."""
    return source != target and (source.kind not in "biu" or target == np.float16)


def are_float_errors_handled() -> bool:
    """Whether the program has asked to act on such reports, which kernels cannot make."""
    modes = np.geterr()
    warned = {modes["over"], modes["invalid"]}  # by default
    if modes["under"] != "ignore" or not warned <= {"warn", "ignore"}:
        return True
    return "warn" in warned and any(
        action == "error" and issubclass(RuntimeWarning, category)
        for action, _, category, _, _ in warnings.filters
    )


def may_fail(source: DType, target: DType) -> bool:
    """Whether the cast may raise over some value, and so half-way through an array."""
    if is_number(source) and is_number(target):
        return may_set_float_error(source, target) and are_float_errors_handled()
    return source != target


def pieces(*arrays: Array, writes_last: bool = False) -> Iterator[Any]:
    """Flat pieces of arrays of one shape, so that a temporary stays small beside a mapped file."""
    modes: Any = [["readonly"]] * (len(arrays) - writes_last) + [["writeonly"]] * writes_last
    flags: Any = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    with np.nditer(arrays, flags, modes, buffersize=_PIECE_ELEMENTS) as iterator:
        yield from iterator


@functools.lru_cache
def may_change_integers(source: DType, target: DType) -> bool:
    if source.kind not in "iu" or not is_number(target):
        return False
    (low, high), limits = _exact_range(target), np.iinfo(source)
    return limits.min < low or high < limits.max


def first_changed(integers: Array, dtype: DType) -> int | None:
    """The flat index of the first of them that `dtype` does not hold exactly."""
    if not integers.size or not may_change_integers(integers.dtype, dtype):
        return None
    low, high = _exact_range(dtype)
    if low <= int(integers.min()) and int(integers.max()) <= high:
        return None
    if dtype.kind in "biu":
        changed = (integers < low) | (integers > high)
    else:
        limits = np.iinfo(integers.dtype)
        with np.errstate(all="ignore"):
            cast = integers.astype(dtype).real.astype(np.float64)
            # What has left the integers' range could come back as anything.
            changed = (cast < limits.min) | (cast >= float(limits.max + 1))
            changed |= cast.astype(integers.dtype) != integers
    return int(changed.argmax()) if changed.any() else None


def _exact_range(dtype: DType) -> tuple[int, int]:
    """Every integer between these is a value of the type."""
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    digits = 8 if dtype.name == "bfloat16" else np.finfo(dtype).nmant + 1
    return -(1 << digits), 1 << digits
