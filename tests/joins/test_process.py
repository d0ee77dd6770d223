"""Joins in a long-lived process: memory, threads, forks and the compiler."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, random_array, run_python

import abut
from abut.backends.cpu import compiler

BYTE = np.dtype("u1")
MEBIBYTE = 1 << 20


def test_an_impossible_result_is_a_memory_error(kernels):
    with pytest.raises(MemoryError):
        abut.concatenate([np.broadcast_to(np.uint8(1), 2**58)] * 2)


def test_sizes_that_overflow_are_refused(kernels):
    with pytest.raises(abut.ShapeError, match="overflow"):
        abut.concatenate([np.broadcast_to(np.uint8(1), 2**62)] * 4)


def test_a_small_join_loads_no_heavy_module():
    printed = run_python("""
        import sys, numpy as np, abut
        arrays = [np.ones((256, 512), "f4"), np.ones((256, 3), "f4")]
        abut.concatenate(arrays, 1)
        abut.stack(arrays, pad="end")
        abut.split(arrays[0], 2, copy=True)
        print(*sorted({"llvmlite", "onnx", "torch"} & set(sys.modules)))
    """)
    assert printed.strip() == ""


def test_a_small_join_compiles_nothing_once_the_compiler_is_loaded():
    printed = run_python("""
        import numpy as np, abut
        from abut.backends.cpu import compiler
        abut.concatenate([np.zeros(1 << 23)])
        loaded = len(compiler._loaded)
        abut.concatenate([np.ones((100, 3))] * 2, 1)
        abut.stack([np.ones(3), np.ones(4)], pad="end")
        print(len(compiler._loaded) - loaded)
    """)
    assert printed.strip() == "0"


@pytest.mark.parametrize("step", [1, 2])
def test_metadata_is_kept_where_numpy_keeps_it_and_never_comes_from_an_earlier_join(kernels, step):
    for dtype in (np.dtype("H", metadata={"unit": "m"}), np.dtype("H")) * 2:
        arrays = [np.zeros(3001, dtype)[::step]] * 2
        for inputs, options in (
            (arrays, {}),
            (arrays[:1], {}),
            ([np.ones(9, "B")], {"dtype": dtype}),
        ):
            expected = np.concatenate(inputs, **options).dtype.metadata
            assert abut.concatenate(inputs, **options).dtype.metadata == expected
            assert abut.concatenate(inputs, pad="end", **options).dtype.metadata == expected


def test_large_and_repeated_joins_reach_the_kernels(launches):
    abut.concatenate([np.zeros(64 * MEBIBYTE, BYTE)] * 2)
    assert len(launches) == 1
    for _ in range(3):  # strided inputs are planned when they come a second time
        abut.concatenate([np.zeros((1237, 1000), BYTE)[:, 1:]] * 2)
    assert len(launches) == 3


def test_changing_shapes_compile_nothing_more(kernels):
    def join(size):
        inputs = [np.ones((size, size + 40), "f4")] * (size % 7 + 1)
        abut.concatenate(inputs, size % 2)
        abut.stack(inputs, size % 2)

    join(20)
    compiled = len(compiler._loaded)
    for size in range(21, 200):
        join(size)
    assert len(compiler._loaded) == compiled


@pytest.mark.parametrize("count", [24_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_resident_memory_is_flat(count):
    printed = run_python(f"""
        import numpy as np, psutil, abut
        source, generator = np.ones((2000, 100), "f4"), np.random.default_rng(0)
        for quarter in range(4):
            for first, second in generator.integers(1, 2000, ({count} // 40, 2)):
                for _ in range(10):  # unplanned, then planned, then from the cache
                    abut.concatenate([source[:first], source[:second]])
            print(psutil.Process().memory_info().rss)
    """)
    sizes = list(map(int, printed.split()))
    assert sizes[-1] - sizes[0] < 4 * MEBIBYTE


def test_the_inputs_are_not_leaked(kernels):
    array = np.ones(5)
    before = sys.getrefcount(array)
    for _ in range(10):
        abut.stack([array, array])
        abut.stack([array, [1] * 5])
    assert sys.getrefcount(array) == before


@pytest.mark.parametrize("count", [10_000, 100_000])
def test_python_does_no_work_for_each_input(kernels, count):
    """So the time is that of a few array operations and the walk, which are linear."""
    inputs, events = [np.full((i % 3, 4), i) for i in range(count)], []
    abut.concatenate(inputs[:9])

    def trace(frame, event, argument):
        events.append(event)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        joined = abut.concatenate(inputs)
    finally:
        sys.settrace(previous)
    assert_same(joined, np.concatenate(inputs))
    assert len(events) < 5000


def join_and_check(seed):
    kept = []
    for rows in [1000, 1001, 1000, 1000] * 10:
        inputs = [np.full((rows, 50), seed + part, "i4") for part in range(3)]
        kept.append((abut.concatenate(inputs, 1), np.concatenate(inputs, 1)))
        assert all(np.array_equal(*pair) for pair in kept)
        del kept[:-2]
    return seed


def test_many_threads(kernels):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(join_and_check, range(16))) == list(range(16))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_never_share_a_block(kernels):
    join_and_check(0)  # leaves idle blocks and spinning threads behind
    inherited = abut.stack([random_array((500, 500))] * 2)
    with multiprocessing.get_context("fork").Pool(2) as workers:
        assert workers.map_async(join_and_check, range(6), 1).get(60) == list(range(6))
    assert_same(inherited[1], random_array((500, 500)))


def test_a_child_may_be_forked_while_another_thread_loads_the_compiler():
    run_python("""
        import os, signal, sys, threading, numpy as np, abut
        importing, forked = threading.Event(), threading.Event()

        class Pause:
            def find_spec(self, name, *_):
                if name == "abut.backends.cpu.builtin":
                    return self.spec

            def create_module(self, spec):
                return None

            def exec_module(self, module):
                importing.set()
                forked.wait(1)
                self.loader.exec_module(module)

        import importlib.util
        pause = Pause()
        spec = importlib.util.find_spec("abut.backends.cpu.builtin")
        pause.spec, pause.loader, spec.loader = spec, spec.loader, pause
        sys.meta_path.insert(0, pause)
        large = [np.ones(1 << 22)] * 2
        thread = threading.Thread(target=abut.concatenate, args=[large])
        thread.start()
        importing.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(0 if np.array_equal(abut.concatenate(large), np.concatenate(large)) else 1)
        forked.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_another_thread_may_change_the_list(kernels):
    inputs, stop = [np.full(50_000, 7) for _ in range(20)], threading.Event()

    def churn():
        while not stop.is_set():
            inputs.append(np.full(50_000 + len(inputs) % 2, 7))
            inputs.pop(0).sum()
            np.zeros(50_000).fill(1)  # takes over the memory that was just freed

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(100):
            assert (abut.concatenate(inputs) == 7).all()
    finally:
        stop.set()
        thread.join()


def test_a_loop_of_tiny_joins_leaves_numpy_and_keeps_nothing():
    run_python("""
        import sys, tracemalloc, numpy as np, abut
        from abut.joins.policy import policy

        arrays = [np.full((4, 8), value, np.dtype("f4").newbyteorder("=")) for value in (1, 2)]
        expected = np.concatenate(arrays, 1)
        for _ in range(policy.loading_calls):
            abut.concatenate(arrays, 1)
        abut.joins.dispatch._NUMPYS, references = None, sys.getrefcount(arrays[0].dtype)
        tracemalloc.start()
        for _ in range(10_000):
            assert np.array_equal(abut.concatenate(arrays, 1), expected)
        assert tracemalloc.get_traced_memory()[0] < 10_000
        assert sys.getrefcount(arrays[0].dtype) - references in (0, 1)
    """)


def test_tensors_are_joined_on_pytorchs_threads_but_not_after_a_fork():
    run_python("""
        import os, signal, psutil, torch, abut
        torch.set_num_threads(2)
        x = torch.rand(1 << 22) + 1
        threads = psutil.Process().num_threads()
        kept = [abut.cat([x, x]) for _ in range(3)]
        assert abut.joins.policy.policy.readers and psutil.Process().num_threads() == threads
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(int((abut.cat([x, x]).numpy() != kept[2].numpy()).any()))
        assert os.waitpid(child, 0)[1] == 0
    """)
