"""Keeps a forked child away from its parent's drivers, in which it would hang or crash."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

from abut.ir.errors import DeviceError

_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_is_claimed = _is_inherited = False


class Holder:
    """An object that holds some of a driver's. A forked child never frees it."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        holder = super().__new__(cls)
        _holders.add(holder)
        return holder


def claim() -> None:
    """To be called before a driver is loaded."""
    global _is_claimed
    check()
    _is_claimed = True


def check() -> None:
    if _is_inherited:
        raise DeviceError(
            "this process was forked from one that had used a GPU, and GPU drivers do not survive "
            "a fork; start it with the 'spawn' method, or fork before the first use"
        )


def _after_fork() -> None:
    global _is_inherited
    _is_inherited = _is_claimed
    for holder in _holders:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
