"""One model on ever new shapes: few plans, no new kernels, and the results of a fresh load."""

import functools
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import floats
from oracle import assert_close, expected, normal, parsed, poison, runner_of, weights
from support import against_guard_page

import abut
from abut.backends.cpu import compiler
from abut.backends.cpu.backend import CpuBackend
from abut.interop import result_pool
from abut.model import planner

IMAGE, TEXT = "float[N, 8, H, W] x", "float[N, H, 16] x"
CONSTANTS = {
    "w": weights(16, 8, 3, 3),
    "v": weights(16, 16, 3, 3),
    "each": weights(8, 1, 5, 5),
    "point": weights(8, 8, 1, 1),
    "stem": weights(16, 3, 7, 7),
    "cube": weights(4, 1, 3, 3, 3),
    "matrix": weights(16, 16),
    "gates": weights(2, 32, 16),
    "memory": weights(2, 32, 8),
    "table": normal(64, 16),
    "twice": floats(1, 1, 2, 2),
    "odd": floats(1, 1, 1.5, 2.3),
    "rim": [0, 0, 1, 0, 0, 0, 2, 1],
    "heads": [0, 0, 2, 8],
    "merged": [0, -1, 16],
    "half": np.float32(0.5),
    "yes": True,
    **{f"n{n}": n for n in range(4)},
    **{f"at{n}": [n] for n in range(5)},
    "last": [-1],
}
PADDED = "pads = [1, 1, 1, 1]"
# N, H and W vary. Each model serves any sizes from 1 on.
MODELS = {
    "joined convolutions": (
        IMAGE,
        f"""a = Conv<{PADDED}>(x, w) r = Relu(a) b = Conv<{PADDED}>(r, v)
        j = Concat<axis = 1>(r, b) p, q = Split<axis = 1, num_outputs = 2>(j) s = Add(p, q)
        k = Concat<axis = 2>(s, s) y = Conv<{PADDED}, strides = [2, 2]>(k, v)""",
    ),
    "a wide first layer": (
        "float[N, 3, H, W] x",
        f"""a = Conv<pads = [3, 3, 3, 3], strides = [2, 2]>(x, stem)
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, {PADDED}>(a)""",
    ),
    "squeeze and excite": (
        IMAGE,
        """a = Conv<group = 8, auto_pad = "SAME_UPPER", strides = [2, 1]>(x, each)
        m = GlobalAveragePool(a) c = Conv(m, point) g = Sigmoid(c) y = Mul(a, g)""",
    ),
    "a channel shuffle": (
        IMAGE,
        """a = Conv(x, point) b = Conv(a, point) j = Concat<axis = 1>(a, b) s = Shape(j)
        n = Shape<end = 1>(j) rest = Shape<start = 2>(j) g = Concat<axis = 0>(n, at2, last, rest)
        r = Reshape(j, g) t = Transpose<perm = [0, 2, 1, 3, 4]>(r) u = Reshape(t, s)
        y = Conv<pads = [1, 1, 1, 1]>(u, v)""",
    ),
    "upsampling": (
        IMAGE,
        """a = Resize<coordinate_transformation_mode = "asymmetric",
            nearest_mode = "floor">(x, , twice)
        b = Conv(x, point) c = ConvTranspose<strides = [2, 2], output_padding = [1, 1]>(b, point)
        y = Concat<axis = 1>(a, c)""",
    ),
    "linear resizing": (IMAGE, 'y = Resize<mode = "linear">(x, , odd)'),
    "cubic resizing to a size": (
        IMAGE,
        """s = Shape(x) f = Cast<to = 1>(s) m = Mul(f, odd) r = Ceil(m) n = Cast<to = 7>(r)
        y = Resize<mode = "cubic">(x, , , n)""",
    ),
    "padding": (IMAGE, 'a = Pad(x, rim) y = Pad<mode = "reflect">(a, rim)'),
    "a grid": (
        IMAGE,
        "t = Transpose<perm = [0, 2, 3, 1]>(x) g = Slice(t, at0, at2, at3) y = GridSample(x, g)",
    ),
    "volumes": (IMAGE, "u = Unsqueeze(x, at1) y = Conv<pads = [1, 1, 1, 1, 1, 1]>(u, cube)"),
    "normalising": (
        IMAGE,
        "m = MeanVarianceNormalization<axes = [1, 2, 3]>(x) y = Softmax<axis = 2>(m)",
    ),
    "halves": (IMAGE, "h = Cast<to = 10>(x) t = Transpose(h) y = Cast<to = 1>(t)"),
    "attention": (
        TEXT,
        """s = Shape(x) length = Gather(s, n1) places = Range(n0, length, n1)
        e = Gather(table, places) a = Add(x, e) p = MatMul(a, matrix) r = Reshape(p, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(r) k = Transpose<perm = [0, 2, 3, 1]>(r)
        scores = MatMul(q, k) low = Trilu<upper = 0>(scores) soft = Softmax(low) o = MatMul(soft, q)
        t = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(t, merged)""",
    ),
    "a cache": (
        "float[N, H, 16] x, float[N, W, 16] past",
        """c = Concat<axis = 1>(past, x) t = Transpose<perm = [0, 2, 1]>(c) m = MatMul(x, t)
        e = Gather<axis = 1>(m, last) y = CumSum(e, n2)""",
    ),
    "a two-way LSTM": (
        TEXT,
        'y = LSTM<hidden_size = 8, direction = "bidirectional">(x, gates, memory)',
    ),
    "a branch": (
        TEXT,
        """m = ReduceMean<keepdims = 0>(x) c = Less(m, half)
        y = If(c) <then_branch = t () => (a) { a = MatMul(x, matrix) },
                   else_branch = e () => (b) { b = Neg(x) }>""",
    ),
    "a size from data": (
        TEXT,
        """c = Less(x, half) f = Cast<to = 7>(c) count = ReduceSum<keepdims = 0>(f)
        more = Add(count, n1) places = Range(n0, more, n1) y = Mul(places, count)""",
    ),
}


def model_named(name):
    ports, body = MODELS[name]
    used = {key: x for key, x in CONSTANTS.items() if key in re.findall(r"\w+", body)}
    return parsed(f"({ports}) => (y) {{ {body} }}", **used)


def inputs_of(model, seed, least=1):
    pick = random.Random(seed)
    sizes = {axis: pick.choice([least, 2, 3, pick.randint(4, 40)]) for axis in "HW"}
    sizes["N"] = pick.randint(least, 3)
    return {
        port.name: normal(*(sizes.get(size, size) for size in port.shape), seed=seed)
        for port in model.inputs
    }


@pytest.fixture
def plans(monkeypatch):
    """Those that have been made."""
    made, plan = [], planner.PartitionPlan
    monkeypatch.setattr(planner, "PartitionPlan", lambda *x: (made.append(plan(*x)), made[-1])[1])
    return made


def check_stream(name, device, seeds, prepare=lambda x: x):
    model = abut.load(proto := model_named(name), device=device)
    for seed in seeds:
        inputs = {key: prepare(x) for key, x in inputs_of(model, seed).items()}
        assert_close(model.run(inputs), expected(proto, inputs), 1e-4)
        poison(model)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_random_sizes(name, device, plans):
    if device != "cpu" and "LSTM" in name:
        pytest.skip("a GPU unrolls a loop, for each length anew")
    check_stream(name, device, range(40 if device == "cpu" else 16))
    assert len(plans) <= 12


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", MODELS)
def test_a_bound_plan_stays_inside_its_memory(name, side, monkeypatch):
    guarded = functools.partial(against_guard_page, side=side)
    monkeypatch.setattr(CpuBackend, "allocate", lambda _, n: guarded(np.full(n, 0xFF, np.uint8)))
    monkeypatch.setattr("abut.model.arenas.Arenas.give", lambda *_: None)
    monkeypatch.setattr(result_pool, "empty", lambda *x: guarded(np.empty(*x)))
    check_stream(name, "cpu", range(100, 116), guarded)


@pytest.mark.parametrize("name", MODELS)
def test_empty_inputs_among_others_fare_as_in_a_fresh_load(name):
    def outcome(model, inputs):
        try:
            return model.run(inputs)
        except abut.Error as error:
            return str(error)

    model = abut.load(proto := model_named(name))
    for seed in range(12):
        inputs = inputs_of(model, seed, least=0)
        got, want = outcome(model, inputs), outcome(abut.load(proto), inputs)
        if isinstance(want, str):
            assert got == want
        else:
            np.testing.assert_allclose(got["y"], want["y"], 1e-3, 1e-4, strict=True)


def warmed(name, device="cpu"):
    model = abut.load(model_named(name), device=device)
    for n in (2, 3):
        model(normal(n, 8, 5 * n, 7 * n))
    return model


def test_a_new_shape_needs_no_plan_and_no_kernel(device, plans):
    model = warmed("joined convolutions", device)
    backend = runner_of(model).devices[0].backend
    kernels = compiler._loaded if device == "cpu" else backend._kernels
    count = len(kernels)
    for shape in [(1, 8, 1, 1), (1, 8, 64, 3), (5, 8, 17, 90)]:
        model(normal(*shape))
    assert (len(plans), len(kernels)) == (2, count)


@pytest.mark.parametrize("name", ["joined convolutions", "upsampling", "a channel shuffle"])
def test_joins_are_as_free_as_with_fixed_sizes(name, plans):
    warmed(name)
    exact, opened = plans
    assert not opened.views[opened.partition.inputs[0]].is_fixed
    assert opened.obstacles == exact.obstacles


def test_a_shape_that_keeps_coming_gets_its_own_plan(plans):
    model, x = warmed("joined convolutions"), normal(1, 8, 9, 9)
    for _ in range(2 * planner.STREAK):
        model(x)
    assert len(plans) == 3 and plans[-1].outputs[0].shape == (1, 16, 9, 5)


def test_a_node_that_needs_numbers_is_named():
    text = f"""({IMAGE}) => (y) {{ s = Shape(x) n = Add(s, more)
        [blur] y = Resize<mode = "linear", antialias = 1>(x, , , n) }}"""
    model = abut.load(proto := parsed(text, more=[0, 0, -1, -2]))
    for n in range(4, 10):
        assert_close(model.run(inputs := {"x": normal(1, 8, n, n + 2)}), expected(proto, inputs))
    (note,) = model.explain(inputs).notes
    assert "one by one" in note and "'blur'" in note


def test_what_is_kept_is_bounded():
    model = warmed("padding")
    for width in range(1, 3 * planner.MOST_KEPT):
        model(normal(1, 8, 2, width))
    (stage,) = runner_of(model).stages
    assert len(stage.bound) == planner.MOST_KEPT and len(stage.exact) <= planner.MOST_EXACT


def test_errors_are_worded_for_the_shapes_at_hand():
    model = abut.load(
        parsed("(float[N] x, float[M] z, int64 i) => (y) { s = Add(x, z) y = Gather(s, i) }")
    )
    for n in (4, 5, 6):
        model(normal(n), normal(n), np.array(3))
    with pytest.raises(abut.ShapeError, match=r"shapes \(7,\), \(8,\) do not broadcast"):
        model(normal(7), normal(8), np.array(3))
    with pytest.raises(abut.ShapeError, match="index is 3; expected one from -2 to 1"):
        model(normal(2), normal(2), np.array(3))
    assert model(normal(7), normal(1), np.array(3)) == normal(7)[3] + normal(1)[0]


def test_a_size_past_the_memory_is_refused():
    model = abut.load(parsed("(int64[2] s) => (y) { c = ConstantOfShape(s) y = Exp(c) }"))
    for n in (2, 3, 4):
        assert model(np.array([n, 2 * n + 1])).shape == (n, 2 * n + 1)
    for size in (1 << 20, 1 << 40, -1):
        with pytest.raises(abut.Error, match=r"bytes|negative"):
            model(np.array([size, size]))


def test_missing_data_in_a_new_shape(device):
    model, x = warmed("joined convolutions", device), normal(1, 8, 40, 41)
    x[..., :5, :5] = np.nan
    want = expected(model_named("joined convolutions"), {"x": x})["y"]
    np.testing.assert_allclose(model(x), want, atol=1e-4)


def test_threads_with_shapes_of_their_own(device):
    model = abut.load(proto := model_named("attention"), device=device)
    calls = [inputs_of(model, seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as threads:
        for inputs, results in zip(calls, threads.map(model.run, calls), strict=True):
            assert_close(results, expected(proto, inputs))


def test_threads_that_plan_side_by_side_count_as_one_try(plans, monkeypatch):
    model, count = abut.load(model_named("joined convolutions")), planner.MOST_TRACES
    barrier, plan = threading.Barrier(count, timeout=60), planner.PartitionPlan
    with monkeypatch.context() as patch, ThreadPoolExecutor(count) as threads:
        patch.setattr(planner, "PartitionPlan", lambda *x: (barrier.wait(), plan(*x))[1])
        for first in (5, 20):  # plans for fixed sizes, and then for an open height
            list(threads.map(model, [normal(1, 8, first + n, 9) for n in range(count)]))
    plans.clear()
    for width in range(10, 15):
        model(normal(1, 8, 7, width))
    assert len(plans) == 1 and not model.explain({"x": (1, 8, 7, 9)}).notes


def test_arrays_on_a_gpu_and_targets(gpu, monkeypatch):
    model, proto = warmed("squeeze and excite", gpu), model_named("squeeze and excite")
    arrays = [normal(1, 8, n, 5) for n in (3, 9, 30)]
    placed = [abut.to_device(x, gpu) for x in arrays]
    with monkeypatch.context() as patch:
        patch.setattr(runner_of(model).devices[0].backend, "_wait", pytest.fail)
        queued = list(map(model, placed))
    for x, result in zip(arrays, queued, strict=True):
        want = expected(proto, {"x": x})
        assert_close({"y": result.numpy()}, want)
        assert_close(model.run({"x": x}, np.empty_like(want["y"])), want)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 1000, 50))
@pytest.mark.parametrize("name", MODELS)
def test_many_streams(name, start):
    check_stream(name, "cpu", range(start, start + 50))
