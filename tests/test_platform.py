"""A short set that touches whatever differs between systems and processors. It runs on each."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from cases import CASES
from oracle import assert_close, check, expected, normal, parsed, weights
from support import against_guard_page, assert_same, random_array, run_python

import abut
from abut.backends import cache
from abut.backends.cpu import machine
from abut.backends.cpu.threads import shared_pool
from abut.cli import main
from abut.joins.policy import Policy, policy


@pytest.fixture
def kernels():
    with policy.replaced_by(Policy(tiny=-1, at_once=0, loading=0, planning=0, compiling=0)):
        yield policy


@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 9, 40), (1,) * 20, (3000, 70)])
@pytest.mark.parametrize("nbytes", [70_000, 40 << 20])  # the larger has a stack frame of many pages
def test_dense_joins(widths, nbytes, kernels):
    whole = np.resize(np.arange(251, dtype="u1"), (nbytes // sum(widths), sum(widths)))
    parts = [against_guard_page(x, "end") for x in np.split(whole, np.cumsum(widths)[:-1], 1)]
    assert np.array_equal(abut.concatenate(parts, 1), whole) and kernels.programs


def test_planned_joins(kernels):
    images = [random_array((50, 70, 3), "u1", seed).transpose(2, 0, 1) for seed in range(4)]
    assert_same(abut.stack(images, dtype="f2", order="C"), np.array(images, "f2"))
    assert kernels.programs


def test_tensors_reach_the_kernels_where_there_is_pytorch(kernels):
    torch = pytest.importorskip("torch")
    x = torch.rand(300, 500)
    joined = abut.cat([x, x], 1)
    assert torch.equal(joined, torch.cat([x, x], 1)) and torch.Tensor in kernels.readers
    joined.resize_(400_000)


@pytest.mark.parametrize("name", sorted(CASES)[::12])
def test_a_sample_of_the_kernels(name):
    check(*CASES[name])


def test_a_stream_with_attention_and_narrow_weights():
    text = """(float[1, N, 128] x, float[1, P, 128] past) => (y, present) {
        k = MatMul(x, w) present = Concat<axis = 1>(past, k)
        t = Transpose<perm = [0, 2, 1]>(present)
        s = MatMul(x, t) p = Softmax(s) y = MatMul(p, present) }"""
    proto = parsed(text, w=(weights(128, 128) / 4).astype("f2").astype("f4"))
    stream, past = abut.load(proto).stream(), normal(1, 0, 128)
    for length in (40, 1, 1):
        wanted = expected(proto, {"x": (x := normal(1, length, 128)), "past": past})
        past = wanted.pop("present")
        assert_close(stream.run({"x": x}), wanted)


def test_workers_start_and_threads_share_a_model():
    proto = parsed("(float[200, 300] x) => (y) { y = MatMul(x, w) }", w=weights(300, 1000))
    model, inputs, found = abut.load(proto, threads=2), {"x": normal(200, 300)}, []
    threads = [threading.Thread(target=lambda: found.append(model.run(inputs))) for _ in range(3)]
    for start_or_join in (threading.Thread.start, threading.Thread.join):
        list(map(start_or_join, threads))
    for results in found:
        assert_close(results, expected(proto, inputs))
    assert len(found) == 3 and shared_pool().threads >= 2


@pytest.mark.skipif(sys.platform == "darwin", reason="typical sizes serve there")
def test_the_sizes_of_the_caches_are_known():
    told = (
        Path("/sys/devices/system/cpu/cpu0/cache/index2/size").exists() or sys.platform == "win32"
    )
    assert (32 << 10 <= machine.cache_bytes(2, typical=0) <= 64 << 20) == told


def test_another_process_loads_the_cached_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("ABUT_CACHE_DIR", str(tmp_path))
    join = "import abut, numpy as np; assert abut.stack([np.ones(1 << 22)] * 2).all()"
    run_python(join, 600)
    assert cache.entries()
    run_python(f"from abut.backends.cpu import compiler; compiler._build = None; {join}", 600)


def test_a_folder_that_others_may_write_to_holds_no_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("ABUT_CACHE_DIR", str(tmp_path))
    cache.folder().mkdir()
    os.chmod(cache.folder(), 0o777)
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "profile"))
    assert [cache.compiled("a", "b", lambda code=code: code) for code in (b"1", b"2")] == [
        b"1",
        b"2",
    ]


def test_the_command(tmp_path, capsys):
    graph = abut.Graph()
    graph.output(graph.concat([graph.relu(graph.input("x", (1, 2, 3, 3)))] * 2), "y")
    graph.save(path := tmp_path / "modèle.onnx")
    assert main(["explain", str(path)]) == 0 and "Joins" in capsys.readouterr().out
    assert main(["explain", "--no-such-option"]) == 2
