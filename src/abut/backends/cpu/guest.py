"""Runs a join on another library's threads. Beside those, abut's own would fight for the cores."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from abut.backends.cpu import compiler
from abut.backends.cpu.builtin import builtin
from abut.backends.cpu.machine import MOST_THREADS
from abut.backends.cpu.scheduler import (
    FIRST,
    FUNCTION,
    RECORD_WORDS,
    STOP,
    THREADS,
    WORDS,
    run_from_python,
)
from abut.ir.stopping import checkpoint
from abut.lang import I32, INDEX, Builder, Cpu, kernel


class GuestPool:
    """In the place of a `ThreadPool`, for steps without scratch or control flow."""

    threads = MOST_THREADS

    def __init__(self, parallel_for: int) -> None:
        """It is the address of a C function of (first, stop, least share, callback, context)."""
        self._state = (ctypes.c_int64 * 2)(parallel_for, compiler.load(run_share()).address)
        context = (compiler.load(launch_as_guest()).address, ctypes.addressof(self._state))
        routine = run_from_python(object.__basicsize__)
        self.run: Callable[..., None] = builtin(
            routine, (id(None), id(int), *context, id(checkpoint))
        )

    def grow(self, threads: int) -> None:
        """That is up to the library."""


@kernel
def launch_as_guest(k: Builder) -> None:
    """It has the arguments of the scheduler's `launch`, and runs one record."""
    cpu = Cpu(k)
    address, records, position, count, bases, *_ = cpu.arguments(8)
    with k.when(position < count):
        state, record = cpu.pointer(address), cpu.pointer(records) + position * RECORD_WORDS
        context = k.local(INDEX, 2)
        context[0], context[1] = cpu.address(record), bases
        share = (record[STOP] - record[FIRST] + record[THREADS] - 1) // record[THREADS]
        span = (record[FIRST], record[STOP], share)
        cpu.call(state[0], *span, state[1], cpu.address(context), result=I32)
    cpu.finish(position + 1)


@kernel
def run_share(k: Builder) -> None:
    """run_share(first, stop, context)."""
    cpu, memo = Cpu(k), k.local(INDEX, 1)
    first, stop, address = cpu.arguments(3)
    context, memo[0] = cpu.pointer(address), -1
    record = cpu.pointer(context[0])
    cpu.call(record[FUNCTION], record[WORDS], context[1], first, stop, 0, cpu.address(memo))
    cpu.finish()
