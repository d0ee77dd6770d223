"""Models among threads, forks, signals and long lives."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from oracle import assert_close, expected, normal, weights
from support import interrupted_everywhere, run_python

import abut
from abut.model.collector import paused_collector


def network(width=32):
    g = abut.Graph()
    x = g.conv(g.input("x", (1, 3, 32, 32), free={2: "h", 3: "w"}), weights(width, 3, 3, 3))
    branches = [g.conv(x, weights(width, width, size, size), padding="same") for size in (1, 3)]
    g.output(g.max_pool(g.relu(g.concat(branches)), 2), "y")
    return g


def in_fresh_process(tmp_path, program, graph=None):
    (graph or network()).save(tmp_path / "m.onnx")
    header = f"""
        import os, time, abut, numpy as np
        path, x = {str(tmp_path / "m.onnx")!r}, np.ones((1, 3, 200, 200), np.float32)"""
    return run_python(header + program)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 1.5e-2)])
def test_many_threads_on_one_model(precision, tolerance):
    g, images = network(), [normal(1, 3, 20 + size, 40) for size in range(6)]
    wanted = [expected(g, {"x": x}) for x in images]
    model = abut.load(g, threads=3, precision=precision)
    with ThreadPoolExecutor(8) as threads:
        for number, result in enumerate(threads.map(model, images * 40)):
            assert_close({"y": result}, wanted[number % 6], tolerance)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_after_use(method):
    model, x = abut.load(network(), threads=2), normal(1, 3, 60, 60)
    want = model(x)
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as workers:
        for result in workers.map(model, [x] * 4, timeout=60):
            np.testing.assert_array_equal(result, want)


def test_forks_while_another_thread_runs_the_model(tmp_path):
    program = """
        import threading
        model = abut.load(path, threads=2)
        want = model(x)
        def keep_running():
            while True:
                model(x)
        threading.Thread(target=keep_running, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(0 if np.array_equal(model(x), want) else 1)
            print(os.waitpid(child, 0)[1], end="")
    """
    assert in_fresh_process(tmp_path, program) == "0" * 20


def test_forks_while_other_threads_are_inside_a_stream_and_a_growing(tmp_path):
    g = abut.Graph()
    past = g.input("past", (1,), free={0: "p"})
    g.output(g.concat([past, g.input("x", (2,))], axis=0), "present")
    program = """
        import signal, threading
        stream, grown, inside = abut.load(path).stream(), abut.Growing(), threading.Barrier(3)
        uses = [grown.append, lambda part: stream.run({"x": part})]
        class Endless:
            def __array__(self, *arguments, **keywords):
                inside.wait()
                threading.Event().wait()
        for use in uses:
            use(np.float32([1, 2]))
            threading.Thread(target=use, args=[Endless()], daemon=True).start()
        inside.wait(30)
        if os.fork() == 0:
            signal.alarm(30)
            for use in uses:
                use(np.float32([3, 4]))
            print(grown.array, stream.state["past"], flush=True)
            os._exit(0)
        os.wait()
    """
    assert in_fresh_process(tmp_path, program, g) == "[1. 2. 3. 4.] [1. 2. 3. 4.]\n"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_never_leaves_the_collector_paused():
    for _ in interrupted_everywhere(lambda: paused_collector()(int), lambda paused: paused()):
        was_enabled = gc.isenabled()
        gc.enable()
        assert was_enabled


def test_a_run_beyond_a_memory_cap_leaves_the_model_usable(tmp_path):
    program = """
        import psutil, resource
        model = abut.load(path, precision="bfloat16")
        want, large = model(x), np.ones((1, 3, 900, 900), np.float32)
        model(x[..., :9, :9])
        cap = psutil.Process().memory_info().data + (32 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        try:
            model(large)
        except (MemoryError, abut.UnsupportedError):
            print(np.array_equal(model(x), want))
    """
    assert in_fresh_process(tmp_path, program) == "True\n"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_interrupt_ends_a_long_run_and_leaves_the_model_usable(precision, tmp_path):
    g = abut.Graph()
    x = g.conv(g.input("x", (1, 3, 8, 8), free={2: "h", 3: "w"}), weights(64, 3, 1, 1))
    g.output(g.conv(x, weights(64, 64, 31, 31), padding="same"))
    # The last step of this half-minute run would write `out`.
    program = f"""
        import signal, threading
        model, small = abut.load(path, threads=1, precision="{precision}"), x[..., :9, :9]
        want, out = model(small), np.zeros((1, 64, 1000, 1000), np.float32)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model(np.ones((1, 3, 1000, 1000), np.float32), out=out)
        except KeyboardInterrupt:
            print(np.array_equal(model(small), want) and not out.any())
    """
    assert in_fresh_process(tmp_path, program, g) == "True\n"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_more_threads_than_cores_and_then_idle(tmp_path):
    program = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        lone, crowd = abut.load(path), abut.load(path, threads=16)
        want = lone(x)
        print(lone._parts().usual.runner.devices[0].backend.target.threads)
        print(all(np.allclose(crowd(x), want, atol=1e-4) for _ in range(50)))
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.5)
        print(time.process_time() - before < 0.02)
    """
    assert in_fresh_process(tmp_path, program).split() == ["1", "True", "True"]


def resident_megabytes():
    gc.collect()
    return psutil.Process().memory_info().rss >> 20


@pytest.mark.parametrize("runs", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_memory_is_flat_over_changing_sizes(runs):
    model, sizes = abut.load(network()), np.random.default_rng(0).integers(8, 90, (runs + 200, 2))
    for number, size in enumerate(sizes):
        if number == 200:
            before = resident_megabytes()
        model(np.ones((1, 3, *size), np.float32))
    assert resident_megabytes() - before < 24


def test_a_dropped_model_gives_back_its_memory():
    proto, x, after = network(256).to_onnx(), normal(1, 3, 120, 120), []
    for _ in range(6):
        abut.load(proto)(x)  # 44 MB of arena and 12 MB of weights
        after.append(resident_megabytes())
    assert after[-1] - after[1] < 30
