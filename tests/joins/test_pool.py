"""The pools of memory for results: who owns a block, and how much lies idle for how long."""

import threading
import weakref

import numpy as np
import pytest
from support import run_python

import abut
from abut.backends import idle
from abut.backends.gpu.memory import DeviceBlock, DevicePool, Span
from abut.interop import result_pool

BYTE = np.dtype("u1")
MEBIBYTE = 1 << 20
PATIENCE = 30  # seconds, after which a test gives up on the sweeping thread


@pytest.mark.parametrize("nbytes", [result_pool.LEAST_BYTES, MEBIBYTE])
def test_a_block_returns_only_when_its_last_view_is_gone(nbytes):
    result = result_pool.empty((nbytes,), BYTE)
    address, view = result.ctypes.data, memoryview(result[10:].reshape(2, -1).T)
    del result
    other = result_pool.empty((nbytes,), BYTE)
    assert other.ctypes.data != address
    del view
    assert result_pool.empty((nbytes,), BYTE).ctypes.data == address


def test_a_fresh_block_is_at_most_a_quarter_larger_than_its_result():
    abut.release_memory()
    for nbytes in np.geomspace(result_pool.LEAST_BYTES, 64 * MEBIBYTE, 200).astype(int).tolist():
        assert nbytes <= len(result_pool.empty((nbytes,), BYTE).base) <= 1.25 * nbytes


def test_a_debugger_does_not_change_who_owns_a_block():
    run_python("""
        import sys, numpy as np

        def trace(frame, event, argument):
            if frame.f_code.co_name != "<module>":  # which breaks comprehensions in Python 3.12
                frame.f_locals
            return trace

        sys.settrace(trace)
        import abut
        sys.settrace(None)
        results = [abut.stack([np.full(20_000, i)] * 2, pad="end") for i in range(60)]
        assert all((result == i).all() for i, result in enumerate(results))
    """)


def test_a_result_may_outlive_the_modules():
    run_python("""
        import os, sys, numpy as np
        from abut.backends import idle
        from abut.interop import result_pool
        sys.unraisablehook = lambda _, leave=os._exit: leave(1)
        sys.kept, os.kept = (idle, result_pool), result_pool.empty((1 << 20,), np.dtype("u1"))
    """)


def test_a_growing_result_leaves_little_behind_and_then_nothing():
    printed = run_python(f"""
        import time, numpy as np, psutil, abut
        from abut.backends import idle
        abut.concatenate([np.zeros(1 << 22)])
        abut.release_memory()
        process, more = psutil.Process(), np.ones(8 << 20, "u1")
        start = process.memory_info().rss
        held = lambda: (process.memory_info().rss - start) >> 20
        for _ in range(2):
            result = more
            while result.nbytes < 200 << 20:
                result = abut.concatenate([result, more])
            print(held())
        idle.SWEEP_SECONDS, deadline = 0.01, time.monotonic() + {PATIENCE}
        del result
        while held() > 20 and time.monotonic() < deadline:
            time.sleep(0.01)
        print(held())
    """)
    first, second, last = map(int, printed.split())
    assert max(first, second) < 2.3 * 200 and last <= 20


def test_under_an_address_limit_all_memory_is_the_programs():
    run_python("""
        import resource, numpy as np, psutil, abut
        part = np.ones(20 << 20, "u1")
        abut.concatenate([part])
        limit = psutil.Process().memory_info().vms + (300 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for count in range(2, 14):
            assert abut.concatenate([part] * count).nbytes == count * part.nbytes
        np.empty(280 << 20, "u1")
    """)


def test_idle_blocks_go_before_a_result_is_refused():
    watched = weakref.ref(result_pool.empty((MEBIBYTE,), BYTE).base.block._release)
    assert watched() is not None
    with pytest.raises(MemoryError):
        result_pool.empty((1 << 60,), BYTE)
    assert watched() is None


class Driver:
    """Stands in for a GPU's, and counts its mebibytes."""

    def __init__(self, idle_limit=4096):
        self.held, self.allocations, self.emptied = 0, 0, threading.Event()
        self.pool = DevicePool(self.allocate, 1 << 40, idle_limit * MEBIBYTE)

    def allocate(self, nbytes):
        self.held, self.allocations = self.held + nbytes // MEBIBYTE, self.allocations + 1
        return Span(DeviceBlock(nbytes, nbytes, self.release), 0, nbytes)

    def release(self, nbytes):
        self.held -= nbytes // MEBIBYTE
        if not self.held:
            self.emptied.set()

    def lease(self, mebibytes):
        return self.pool.lease(mebibytes * MEBIBYTE)


def test_a_gpu_gets_back_what_a_growing_result_leaves_behind(monkeypatch):
    driver = Driver()
    for size in range(1, 201):
        result = driver.lease(size)
    assert driver.held < 2.5 * 200
    monkeypatch.setattr(idle, "SWEEP_SECONDS", 0.01)
    del result
    assert driver.emptied.wait(PATIENCE)


def test_sizes_that_take_turns_come_to_need_no_fresh_memory(monkeypatch):
    monkeypatch.setattr(idle, "SWEEP_SECONDS", PATIENCE)
    driver, counts = Driver(), []
    for _ in range(4):
        for size in (40, 300, 64, 128):
            driver.lease(size)
        counts.append(driver.allocations)
    assert counts[1] == counts[3]


def test_idle_memory_is_capped_and_can_be_released(monkeypatch):
    monkeypatch.setattr(idle, "SWEEP_SECONDS", PATIENCE)
    driver = Driver(idle_limit=12)
    for size in (5, 6, 7, 16):
        driver.lease(size)
    assert driver.held == 5 + 6
    abut.release_memory()
    assert driver.held == 0


def test_small_arrays_reuse_a_slab_for_as_long_as_one_holds_it():
    driver, kept = Driver(), []
    for _ in range(50):
        passing = driver.lease(4)
        kept.append(driver.pool.lease(100))
        del passing
        abut.release_memory()
    assert driver.held == 16
    assert len({lease.span.offset for lease in kept}) == len(kept)


def test_release_memory_empties_the_pool():
    result_pool.empty((MEBIBYTE,), BYTE)[:] = 1
    abut.release_memory()
    assert not result_pool.empty((MEBIBYTE,), BYTE).any()
