"""Attention as exporters write it: one step, which never holds the scores whole."""

import numpy as np
import pytest
from oracle import assert_close, check, expected, normal, parsed, poison
from test_kernels import plan_of, run_against_guard_pages

import abut

TURN = "Transpose<perm = [0, 1, 3, 2]>"
REPEAT = "{0}u = Unsqueeze({0}, two) {0}e = Expand({0}u, copies) {0}r = Reshape({0}e, {0}s)"
FORMS = {
    "plain": f"t = {TURN}(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v)",
    "divided and masked": f"""t = {TURN}(k) p = MatMul(q, t) d = Div(p, root) s = Add(d, mask)
        w = Softmax(s) y = MatMul(w, v)""",
    "both sides scaled, with a guard": f"""t = {TURN}(k) a = Mul(q, factor) b = Mul(t, factor)
        p = MatMul(a, b) s = Add(p, mask) w = Softmax(s) bad = IsNaN(w) g = Where(bad, zero, w)
        y = MatMul(g, v)""",
    "a mask of booleans": f"""t = {TURN}(k) p = MatMul(q, t) seen = Greater(mask, low)
        s = Where(seen, p, low) w = Softmax(s) m = MatMul(w, v) y = Relu(m)""",
    "grouped": f"""{REPEAT.format("k")} {REPEAT.format("v")} t = {TURN}(kr) b = Mul(t, factor)
        p = MatMul(q, b) s = Add(p, mask) w = Softmax(s) y = MatMul(w, vr)""",
    "factors that are no numbers": f"""t = {TURN}(k) a = Mul(q, by_depth) n = Shape<start = 3>(k)
        f = Cast<to = 1>(n) u = Unsqueeze(f, one) e = Mul(u, by_row) b = Mul(t, e) s = MatMul(a, b)
        w = Softmax(s) y = MatMul(w, v)""",
    "the operator": "y = Attention<is_causal = 1>(q, k, v)",
}
# Images, groups, heads in each, queries, keys, and the depths of keys and values.
SIZES = [(1, 2, 3, 37, 200, 64, 64), (2, 1, 2, 5, 7, 5, 19), (2, 3, 3, 1, 333, 24, 40)]


def case(form, images, groups, each, length, count, depth, value_depth, is_open=False):
    groups, each = (groups, each) if form in ("grouped", "the operator") else (groups * each, 1)
    causal = np.tri(length, count, count - length, dtype=bool)
    inputs = {
        "q": normal(images, groups * each, length, depth) / 2,
        "k": normal(images, groups, count, depth, seed=1) / 2,
        "v": normal(images, groups, count, value_depth, seed=2),
        "mask": np.where(causal, normal(images, 1, length, count), -np.inf).astype(np.float32),
    }
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    if is_open:
        shapes["q"][2], shapes["k"][2], shapes["v"][2], *shapes["mask"][2:] = "LCCLC"
    ports = ", ".join(f"float{shape} {name}".replace("'", "") for name, shape in shapes.items())
    numbers = {"root": 3, "factor": 0.7, "zero": 0, "low": -1e9}
    constants = {name: np.float32(x) for name, x in numbers.items()}
    constants |= {"by_depth": normal(depth) / 2, "by_row": normal(depth, 1) / depth}
    constants |= {"one": [1], "two": [2], "copies": [1, 1, each, 1, 1]}
    constants |= {f"{x}s": [images, groups * each, -1, inputs[x].shape[3]] for x in "kv"}
    return parsed(f"({ports}) => (y) {{ {FORMS[form]} }}", 23, **constants), inputs


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_onnx_runtime(form, sizes, device):
    check(*case(form, *sizes), device)


@pytest.mark.parametrize("form", FORMS)
def test_the_scores_are_never_held_whole(form, device):
    model, inputs = case(form, 1, 4, 4, 256, 256, 16, 16)
    report = abut.load(model, device=device).explain(inputs)
    assert report.arena_bytes < 16 * 256 * 256 * 4 / 4


def test_shared_heads_are_not_repeated(device):
    model, inputs = case("grouped", 1, 2, 3, 1, 500, 64, 64)
    assert abut.load(model, device=device).explain(inputs).arena_bytes < inputs["k"].nbytes / 4


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_stays_inside_every_buffer(sizes, side):
    model, inputs = case("grouped", *sizes)
    want = expected(model, inputs)["y"]
    got = run_against_guard_pages(model, inputs, side).view(np.float32).reshape(want.shape)
    assert_close({"y": got}, {"y": want})


@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("form", ["divided and masked", "both sides scaled, with a guard"])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, np.inf, np.nan])
def test_a_query_that_sees_nothing_or_nonsense(form, fill, length, device):
    model, inputs = case(form, 2, 2, 1, length, 150, 16, 16)
    inputs["mask"][0, 0, 0, : 150 if fill < 0 else 1] = fill
    got, want = abut.load(model, device=device).run(inputs), expected(model, inputs)
    np.testing.assert_allclose(got["y"], want["y"], atol=1e-5)


def test_changing_lengths(device):
    proto, _ = case("grouped", 1, 2, 3, 1, 1, 32, 32, is_open=True)
    model = abut.load(proto, device=device)
    for length, count in [(9, 9), (40, 130), (1, 131), (1, 1), (33, 97), (2, 400), (17, 17)]:
        _, inputs = case("grouped", 1, 2, 3, length, count, 32, 32)
        assert_close(model.run(inputs), expected(proto, inputs))
        poison(model)


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 9, 8), (1, 3, 8, 11), (2, 1, 11, 4)),
        ((9, 8), (8, 11), (11, 4)),
        ((8,), (8, 11), (11,)),
        ((2, 1, 2, 9, 8), (8, 11), (3, 1, 11, 4)),
        ((2, 9, 300), (2, 300, 11), (2, 11, 300)),
    ],
    ids=str,
)
def test_other_products_around_a_softmax(shapes, device):
    ports = ", ".join(f"float{list(shape)} {x}" for x, shape in zip("qkv", shapes, strict=True))
    model = parsed(f"({ports}) => (y) {{ s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v) }}")
    check(model, {x: normal(*shape) / 3 for x, shape in zip("qkv", shapes, strict=True)}, device)


def test_weights_that_are_wanted_are_kept():
    text = """(float[2, 9, 8] q, float[2, 8, 9] k) => (y, w)
        { s = MatMul(q, k) w = Softmax(s) y = MatMul(w, q) }"""
    check(model := parsed(text), {"q": normal(2, 9, 8), "k": normal(2, 8, 9)})
    assert not any("attend" in step.kernel.name for step in plan_of(model).steps)
