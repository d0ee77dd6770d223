"""The process's one pool of native threads. They never touch the interpreter or its lock."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from abut.backends.cpu import compiler, scheduler
from abut.backends.cpu.builtin import builtin
from abut.backends.cpu.machine import MOST_THREADS
from abut.ir.stopping import checkpoint

_WORD = ctypes.c_int64
_STATE_WORDS = scheduler.SEATS + MOST_THREADS * scheduler.SEAT_WORDS


def _python_api(name: str, *words: int, result: Any = _WORD) -> int:
    """Python's C API has threads and locks on every platform, and needs no GIL for them."""
    function = ctypes.PYFUNCTYPE(result, *[_WORD] * len(words))((name, ctypes.pythonapi))
    return int(function(*words))


def _held_lock() -> int:
    lock = _python_api("PyThread_allocate_lock")
    _python_api("PyThread_acquire_lock", lock, 1)
    return lock


class ThreadPool:
    def __init__(self) -> None:
        # Never freed: workers read it for as long as the process lives.
        block = _python_api("PyMem_RawCalloc", _STATE_WORDS + 16, 8)
        self.state = block + -block % 128
        self._words = (_WORD * _STATE_WORDS).from_address(self.state)
        launch = compiler.load(scheduler.launch()).address
        self.launch: Callable[..., int] = ctypes.CFUNCTYPE(*[_WORD] * 9)(launch)
        routine = scheduler.run_from_python(object.__basicsize__)
        context = (id(None), id(int), launch, self.state, id(checkpoint))
        self.run: Callable[..., None] = builtin(routine, context)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Starts with no workers, as a forked child does."""
        ctypes.memset(self.state, 0, _STATE_WORDS * 8)
        self._words[scheduler.NAP_LOCK] = _held_lock()
        self._lock = threading.Lock()
        self.threads = 1

    def grow(self, threads: int) -> None:
        """Makes sure of `threads` threads, the caller among them, if the system grants them."""
        if threads <= self.threads:
            return
        work = compiler.load(scheduler.work()).address
        with self._lock:
            while self.threads < threads:
                seat = scheduler.SEATS + self.threads * scheduler.SEAT_WORDS
                self._words[seat + scheduler.LOCK] = _held_lock()
                self._words[seat + scheduler.STATE] = self.state
                self._words[seat + scheduler.NUMBER] = self.threads
                words = (work, self.state + seat * 8)
                # On Windows a long has 32 bits.
                if _python_api("PyThread_start_new_thread", *words, result=ctypes.c_long) == -1:
                    return
                self._words[scheduler.WORKERS] = self.threads
                self.threads += 1


@functools.cache
def shared_pool() -> ThreadPool:
    return ThreadPool()
