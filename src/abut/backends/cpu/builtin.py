"""Routines as built-in functions, which Python calls in a tenth of the time that ctypes takes."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Callable, Iterable
from typing import Any

from abut.backends.cpu import compiler
from abut.backends.cpu.elf import kept_forever
from abut.ir.step import Kernel

_METH_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def builtin(routine: Kernel, context: Iterable[int]) -> Callable[..., Any]:
    """The routine takes the `context` words as a bytes object, its arguments, and their count."""
    address = compiler.load(routine).address
    definition = _MethodDefinition(routine.name.encode(), address, _METH_FASTCALL, None)
    kept_forever(definition)  # the function only borrows it
    pointer, instance = ctypes.c_void_p, ctypes.py_object
    signature = ctypes.PYFUNCTYPE(instance, pointer, instance, pointer)
    create = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    words = array.array("q", context).tobytes()
    function: Callable[..., Any] = create(ctypes.addressof(definition), words, None)
    return function
