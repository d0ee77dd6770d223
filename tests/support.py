"""Helpers that make test data and catch a kernel that strays outside its operands."""

import ctypes
import itertools
import math
import mmap
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np

GUARD_BYTE = 0xA5
_GUARD_BYTES = 256


def random_array(shape, dtype=np.float32, seed=0):
    """Values that every numeric type can hold roughly, and that tell positions apart."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iub":
        return generator.integers(0, 2 if dtype.kind == "b" else 128, shape).astype(dtype)
    return (generator.random(shape) * 100).astype(dtype)


@contextmanager
def guard_bytes(shape, dtype, misalign=0):
    """An array to write to, between bytes that must be the same afterwards."""
    start, nbytes = _GUARD_BYTES + misalign, math.prod(shape) * np.dtype(dtype).itemsize
    block = np.full(start + nbytes + _GUARD_BYTES, GUARD_BYTE, np.uint8)
    yield np.ndarray(shape, dtype, block, start)
    assert (block[:start] == GUARD_BYTE).all(), "bytes before the array were written"
    assert (block[start + nbytes :] == GUARD_BYTE).all(), "bytes after the array were written"


def against_guard_page(values, side):
    """A C-ordered copy whose "start" or "end" touches a page that cannot be read or written."""
    page = mmap.PAGESIZE
    inner = -(-values.nbytes // page) * page
    block = mmap.mmap(-1, inner + 2 * page)
    address = np.frombuffer(block, np.uint8).ctypes.data
    for guard in (address, address + page + inner):
        span = (ctypes.c_void_p(guard), ctypes.c_size_t(page))
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(*span, 0) == 0
    offset = {"start": page, "end": page + inner - values.nbytes}[side]
    copy = np.ndarray(values.shape, values.dtype, block, offset)
    copy[...] = values
    return copy


def interrupted_everywhere(make, act):
    """Gives one new object after another, on which `act` met Ctrl-C at a later call each time."""

    def interrupt(frame, event, argument):
        # Python looks for signals as a function starts, and once a built-in one has returned.
        if event in ("call", "c_return") and next(events) == position:
            raise KeyboardInterrupt

    for position in itertools.count():  # noqa: B007
        subject, events = make(), itertools.count()
        try:
            sys.setprofile(interrupt)
            act(subject)
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield subject


def assert_same(actual, expected):
    """Equal in type, shape and every bit."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("equal values, but not the same bits")


def run_python(source, timeout=120):
    """Runs a program in a fresh interpreter, and gives what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
