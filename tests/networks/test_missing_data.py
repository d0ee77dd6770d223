"""NaN and markers of missing data reach the outputs that depend on them, and no others."""

import numpy as np
import pytest
from cases import floats, single
from oracle import expected, model_of, node, normal, parsed, weights

import abut
from abut.compute.winograd import gpu_lowering

MARKERS = [-9999, 9.97e36, -3.4e38, np.nan, np.inf]
MAP = np.random.default_rng(0).random((1, 12, 64, 64), np.float32)


@pytest.fixture(autouse=True)
def winograd_on_gpus(monkeypatch):
    """A small map would not repay it."""
    monkeypatch.setattr(gpu_lowering, "least_cycles", lambda product, *_: 1e9 * product.has_window)


def layers(x, first=(), size=3, **attributes):
    nodes = [
        *first,
        node("Conv", f"{'in' if first else 'x'} w", "c", pads=[size // 2] * 4, **attributes),
        node("Conv", "c v", "y", pads=[1] * 4),
    ]
    constants = {"w": weights(16, x.shape[1], size, size), "v": weights(16, 16, 3, 3)}
    return model_of(nodes, {"x": x}, "y", constants)


def with_corner(x, marker):
    x = x.copy()
    x[..., :21, :21] = marker
    return x


def assert_valid_pixels_agree(model, x, device, start=23):
    got, want = abut.load(model, device=device)(x), expected(model, {"x": x})["y"]
    for part in (np.s_[..., start:, :], np.s_[..., start:]):
        np.testing.assert_allclose(got[part], want[part], atol=1e-4, equal_nan=False)
    assert np.isnan(got[np.isnan(want) & np.isnan(x).any()]).all()


@pytest.mark.parametrize("marker", MARKERS)
def test_pixels_beside_a_marker(marker, device):
    assert_valid_pixels_agree(layers(MAP), with_corner(MAP, marker), device)


@pytest.mark.parametrize("marker", [-9999, np.nan])
def test_a_wide_first_layer(marker, device):
    x = with_corner(MAP[:, :3], marker)
    assert_valid_pixels_agree(layers(x, size=7, strides=[2, 2]), x, device, start=13)


def test_a_marker_among_integers(device):
    x = with_corner((MAP * 3).astype(np.int16), -32768)
    assert_valid_pixels_agree(layers(x, [node("Cast", "x", "in", to=1)]), x, device)


def test_nan_that_the_model_makes_of_its_input(device):
    x = with_corner(MAP + 1, 0)
    assert_valid_pixels_agree(layers(x, [node("Div", "x x", "in")]), x, device)


def test_a_marker_in_an_array_on_a_gpu(gpu):
    model, x = abut.load(layers(MAP), device=gpu), with_corner(MAP, -9999)
    np.testing.assert_array_equal(model(abut.to_device(x, gpu)).numpy(), model(x))


def test_a_convolution_in_a_loop(device):
    text = """(float[1, 12, 64, 64] x) => (y) {
        y = Loop(two, yes, x) <body = b (int64 i, bool go, float[1, 12, 64, 64] old) => (on, new) {
            on = Identity(go) new = Conv<pads = [1, 1, 1, 1]>(old, w) }> }"""
    model = parsed(text, two=2, yes=True, w=weights(12, 12, 3, 3))
    assert_valid_pixels_agree(model, with_corner(MAP, -9999), device)


@pytest.mark.parametrize(
    "x",
    [
        MAP,
        np.round(MAP**4 * 255),
        MAP * 65535,
        normal(*MAP.shape) * 1000,
        MAP * 500 + 2000,
    ],
    ids=["unit", "dark bytes", "16 bits", "wide", "plateau"],
)
def test_ordinary_data_keeps_the_fast_methods(x, device):
    """The methods round differently, which tells them apart."""
    model = abut.load(layers(MAP), device=device)
    marked = x.copy()
    marked[..., 0, 0] = np.nan
    fast, direct = (model(one)[..., 12:, 12:] for one in (x, marked))
    assert (fast != direct).any()
    np.testing.assert_allclose(fast, direct, atol=1e-4 * abs(x).max())


def test_nan_stays_in_its_group(device):
    x = MAP.copy()
    x[:, 3] = np.nan
    model, _ = single("Conv", {"a": x}, {"b": weights(12, 2, 1, 1)}, group=6)
    found = np.isnan(abut.load(model, device=device)(x)).any((0, 2, 3))
    assert np.flatnonzero(found).tolist() == [2, 3]


def test_nan_stays_in_its_bin_of_a_region(device):
    x = MAP.copy()
    x[..., 1, 1] = np.nan
    given = {"a": x, "b": floats([0, 0, 40, 40]), "c": np.array([0])}
    model, _ = single("RoiAlign", given, output_height=4, output_width=4)
    found = np.isnan(abut.load(model, device=device).run(given)["y"]).any((0, 1))
    assert np.flatnonzero(found).tolist() == [0]


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
@pytest.mark.parametrize("place", [0, 7, 24])
@pytest.mark.parametrize(
    "call",
    [
        "y = MaxPool<kernel_shape = [5, 5]>(x)",
        "y, i = MaxPool<kernel_shape = [5, 5]>(x)",
        "y = MaxPool<kernel_shape = [33, 33], pads = [14, 14, 14, 14]>(x)",
        "r = Relu(x) y = GlobalMaxPool(r)",
        "r = Clip(x, low, high) y = ReduceMin(r, axes)",
        "r = Max(low, x) y = ReduceMax(r, axes)",
        "r = Min(x, high) y = ReduceLogSumExp(r, axes)",
        "r = HardSwish(x) y = ReduceSum(r, axes)",
    ],
)
def test_nan_passes_every_maximum(call, place, nan, device):
    x = normal(1, 19, 25)
    x[0, 3, place] = nan
    bounds = {"low": np.float32(0), "high": np.float32(6), "axes": [2, 3]}
    model = parsed(f"(float[1, 19, 5, 5] x) => (y) {{ {call} }}", **bounds)
    found = np.isnan(abut.load(model, device=device)(x.reshape(1, 19, 5, 5)))
    assert np.flatnonzero(found).tolist() == [3]


@pytest.mark.parametrize("difference", ["n = Neg(b) d = Add(a, n)", "d = Sub(a, b)"])
def test_each_node_rounds_by_itself(difference, device):
    body = f"a = Mul(x, x) b = Mul(z, z) {difference} y = Sqrt(d)"
    model = parsed(f"(float[999] x, float[999] z) => (y) {{ {body} }}")
    assert not abut.load(model, device=device)(normal(999), normal(999)).any()


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("depth", [5, 8])
def test_an_infinity_in_the_last_row_of_a_product(depth, is_constant, device):
    a, b = abs(normal(9, depth)), normal(depth, 6)
    b[-1, 2] = np.inf
    model, inputs = single(
        "MatMul", *(({"a": a}, {"b": b}) if is_constant else ({"a": a, "b": b},))
    )
    np.testing.assert_allclose(abut.load(model, device=device).run(inputs)["y"], a @ b, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_division_is_rounded_to_the_nearest(device):
    whole = np.arange(1, 200, dtype=np.float32)
    special = floats(0, -0.0, np.inf, np.nan)
    b = np.concatenate([whole, normal(300), special])
    a = np.concatenate([np.outer(whole[:50], b), normal(50, len(b))])
    a[~np.isfinite(a) | (abs(a) < 1e-30)] = 1
    model, inputs = single("Div", {"a": a, "b": b})
    got, want = abut.load(model, device=device).run(inputs)["y"], a / b
    np.testing.assert_array_equal(got, want)
