"""What only models on a GPU do: tiles, device arrays in and out, their memory, and forks."""

import gc
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import CASES
from oracle import assert_close, check, check_nodes, expected, model_of, node, normal, weights
from support import run_python

import abut
from abut.backends import registry
from abut.backends.gpu import process
from abut.backends.gpu.memory import DeviceBlock
from abut.compute.product import gpu_lowering as convolution
from abut.compute.product.gpu_tiles import tiles
from abut.compute.winograd import gpu_lowering as winograd
from abut.compute.winograd.patches import possible_patches
from abut.model.signature import Signature

X = normal(2, 4, 9, 7)
CONSTANTS = {"w": weights(8, 4, 3, 3), "b": normal(8)}
NODES = [node("Conv", "x w b", "a"), node("Relu", "a", "y")]


@pytest.fixture
def proto():
    return model_of(NODES, {"x": (np.float32, (None, 4, None, None))}, "y", CONSTANTS)


def check_tile(tile, backend, monkeypatch):
    monkeypatch.setattr(convolution, "choose_fragment_tile", lambda *sizes: None)
    monkeypatch.setattr(convolution, "choose_tile", lambda *sizes: tile)
    constants = {"w": weights(134, 38, 3, 3), "b": normal(134)}
    nodes = [node("Conv", "x w b", "y", pads=[1, 0, 2, 1])]
    check_nodes(nodes, {"x": normal(1, 38, 11, 13)}, "y", constants, backend.name)


@pytest.mark.parametrize("own", [(2, 4), (4, 4), (8, 4), (8, 8)])
def test_each_shape_of_a_threads_own_tile(own, backend, monkeypatch):
    alike = [tile for tile in tiles(backend.target) if tile[2:4] == own]
    check_tile(random.Random(0).choice(alike), backend, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_every_tile(part, backend, monkeypatch):
    for tile in tiles(backend.target)[part::8]:
        check_tile(tile, backend, monkeypatch)


@pytest.mark.parametrize("choice", [0, -1], ids=["small patch", "large patch"])
@pytest.mark.parametrize(
    "name", ["residual of the input", "one axis", "3x3", "3x3, unpadded", "3x3 with prologue"]
)
def test_winograd(name, choice, gpu, queued, monkeypatch):
    monkeypatch.setattr(winograd, "choose_patch", lambda work, *_: possible_patches(work)[choice])
    check(*CASES[name], gpu)
    assert any(
        re.search(r"transform_inputs convolve\w* transform_outputs", " ".join(kernels))
        for kernels in queued
    )


def test_a_run_is_one_submission_and_weights_go_up_once(proto, gpu, queued):
    model = abut.load(proto, device=gpu)
    model(X)
    queued.clear()
    model(X[:1])
    products = ["convolve", "convolve_fragments"] if gpu == "cuda" else ["convolve"]
    assert queued in [[[product, "map_reduce"], "wait"] for product in products]


def test_device_arrays_stay_on_the_device(proto, gpu, queued):
    model, wanted = abut.load(proto, device=gpu), expected(proto, {"x": X})
    placed = abut.to_device(X.transpose(0, 2, 3, 1).copy(), gpu).transpose(0, 3, 1, 2)
    out = abut.to_device(np.zeros_like(wanted["y"]), gpu)
    model(X)
    queued.clear()
    result = model(placed)
    assert model(placed, out={"y": out}) is out
    assert "wait" not in queued
    for got in (result, out):
        assert_close({"y": got.numpy()}, wanted)
    with pytest.raises(abut.ShapeError, match=r"out\['y'\] has shape"):
        model(placed[:1], out={"y": out})
    with pytest.raises(abut.DeviceError, match="but the model is on cpu"):
        abut.load(proto)(placed)


def test_repeated_runs_still_check_what_changes(proto, gpu, monkeypatch):
    model, whole = abut.load(proto, device=gpu), normal(3, 4, 9, 7)
    placed, want = abut.to_device(whole, gpu), expected(proto, {"x": whole})["y"]
    results = [model(placed[:2])]
    with monkeypatch.context() as patch:
        patch.setattr(Signature, "arrays", None)
        results += [model(placed[1:]), model(placed[:2])]
    results += [model(placed[::2]), model(placed[::-2]), model(placed[:2])]
    for got, rows in zip(results, ([0, 1], [1, 2], [0, 1], [0, 2], [2, 0], [0, 1]), strict=True):
        assert_close({"y": got.numpy()}, {"y": want[rows]})
    assert_close({"y": model(whole[:2])}, {"y": want[:2]})
    with pytest.raises(abut.DTypeError, match="expected float32"):
        model(abut.to_device(whole[:2].astype(np.int32), gpu))
    with pytest.raises(abut.ArgumentError, match="inputs has"):
        model.run({"x": placed[:2], "more": placed})


def test_host_nodes_between_device_arrays(gpu):
    nodes = [node("Relu", "x", "a"), node("NonZero", "a", "b"), node("Cast", "b", "y", to=1)]
    proto = model_of([*nodes, node("Identity", "x", "z")], {"x": X}, "y z a")
    placed = abut.to_device(X, gpu)
    results = abut.load(proto, device=gpu).run({"x": placed})
    assert results["z"].owner is not placed.owner
    assert_close({name: x.numpy() for name, x in results.items()}, expected(proto, {"x": X}))
    report = check(proto, {"x": X}, gpu)
    assert (report.placement["a"], report.placement["b"]) == (f"{gpu}:0", "cpu")
    assert ("a", X.nbytes, f"{gpu}:0", "cpu") in [tuple(vars(x).values()) for x in report.transfers]


def test_threads_share_a_model(proto, gpu):
    model = abut.load(proto, device=gpu)
    inputs = [{"x": normal(1 + seed % 3, 4, 9, 7, seed=seed)} for seed in range(32)]
    with ThreadPoolExecutor(8) as threads:
        for results, given in zip(threads.map(model.run, inputs), inputs, strict=True):
            assert_close(results, expected(proto, given))


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_model_gives_back_its_memory_without_the_collector(proto, gpu, end):
    def held():
        return sum(one.nbytes if type(one) is DeviceBlock else 1 for one in process._holders)

    abut.load(proto, device=gpu)(X)  # the staging stays with the device
    gc.collect()
    abut.release_memory()  # or an idle block of an earlier test could be swept in between
    gc.disable()
    try:
        before, model = held(), abut.load(proto, device=gpu)
        model(X), model(X[:1])
        assert held() > before
        model = model.close() if end == "close" else None
        assert held() == before
    finally:
        gc.enable()


def test_a_forked_child_is_told_and_its_parent_goes_on(gpu):
    printed = run_python(f"""
        import gc, os, numpy as np, abut
        g = abut.Graph()
        g.output(g.relu(g.input("x", (4,))), "y")
        model, x = abut.load(g, device="{gpu}"), np.ones(4, np.float32)
        placed = abut.to_device(model(x), "{gpu}")
        if os.fork() == 0:
            for use in (lambda: model(x), placed.numpy, lambda: abut.stack([placed] * 2)):
                try:
                    use()
                except abut.DeviceError as error:
                    print(error, flush=True)
            del model, placed, use
            gc.collect()
            print(abut.load(g)(x).sum(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        print(model(x).sum() + placed.numpy().sum())
    """)
    assert printed.count("do not survive a fork") == 3
    assert printed.split()[-2:] == ["4.0", "8.0"]


@pytest.mark.parametrize(
    ("threads", "outcome"), [(64, "at most 64; abut needs 128"), (128, "36.0")]
)
def test_small_work_groups(threads, outcome, require, monkeypatch):
    require("opencl")
    if not registry.choose("opencl")[0].is_software:
        pytest.skip("only PoCL can be told to have small work groups")
    monkeypatch.setenv("POCL_MAX_WORK_GROUP_SIZE", str(threads))
    printed = run_python("""
        import numpy as np, abut
        g, x = abut.Graph(), np.ones((1, 4, 8, 8), np.float32)
        g.output(g.conv(g.input("x", x.shape), np.ones((4, 4, 3, 3))), "y")
        assert abut.load(g, device=["opencl", "cpu"])(x).min() == 36
        try:
            print(abut.load(g, device="opencl")(x).min())
        except abut.DeviceError as error:
            print(error)
    """)
    assert outcome in printed
