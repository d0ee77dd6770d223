"""Building networks in Python."""

import numpy as np
import onnx
import pytest
from oracle import assert_close, check, copied, expected, normal, weights

import abut


def unit(g, x, outputs, size, **options):
    inputs = x.shape[1 if g.layout == "NCHW" else 3] // options.get("groups", 1)
    y = g.conv(x, weights(outputs, inputs, size, size), padding="same", **options)
    spread = np.abs(normal(outputs)) + 0.5
    return g.clip(g.batch_norm(y, spread, normal(outputs), -spread / 9, spread), 0, 6)


def mobilenet(g, x):
    x, channels = unit(g, x, 8, 3, stride=2), 8
    for outputs, stride in ((16, 1), (32, 2), (32, 1)):
        y = unit(g, unit(g, x, channels, 3, groups=channels, stride=stride), outputs, 1)
        x, channels = (x + y if y.shape == x.shape else y), outputs
    return g.softmax(g.dense(g.flatten(g.global_average_pool(x)), weights(32, 10), normal(10)))


def inception(g, x):
    x = unit(g, x, 24, 3)
    branches = [
        unit(g, x, 8, 1),
        unit(g, unit(g, x, 8, 1), 12, 3),
        unit(g, unit(g, x, 4, 1), 6, 5),
        unit(g, g.max_pool(x, 3, stride=1, padding=1), 5, 1),
        unit(g, g.average_pool(x, 3, stride=1, padding=1), 7, 1),
    ]
    return g.average_pool(
        g.conv(g.relu(g.concat(branches, "channels") - 1), weights(9, 38, 1, 1)), 2
    )


@pytest.mark.parametrize("build", [mobilenet, inception])
def test_both_layouts_give_the_same_answers_in_the_same_steps(build, device):
    image, results, steps = normal(2, 3, 14, 18), [], []
    for layout, x in (("NCHW", image), ("NHWC", image.transpose(0, 2, 3, 1).copy())):
        g = abut.Graph(layout)
        g.output(build(g, g.input("x", x.shape)), "y")
        report = check(g, {"x": x}, device)
        assert not any(copied(report).values())
        y = abut.load(g, device=device)(x)
        results.append(
            {"y": y.transpose(0, 3, 1, 2).copy() if layout == "NHWC" and y.ndim == 4 else y}
        )
        steps.append([name for name in report.steps if name != "(outputs)"])
    assert_close(*results)
    assert len(steps[0]) == len(steps[1])


def test_specs_are_known_at_once():
    g = abut.Graph("NHWC")
    y = g.conv(g.input("x", (1, 9, 9, 3)), weights(8, 3, 3, 3), stride=2)
    assert y.spec == abut.Spec((1, 4, 4, 8), np.float32)
    assert g.op("Reshape", g.flatten(y), g.op("Shape", y)).shape == y.shape
    assert g.op("ArgMax", y, axis=3).spec == abut.Spec((1, 4, 4, 1), np.int64)
    assert g.concat([y, y], "height").shape == (1, 8, 4, 8)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda g, x: g.conv(x, weights(8, 4, 3, 3)), abut.ShapeError, "3 channels; expected 4"),
        (lambda g, x: g.conv(x, weights(8, 3, 3, 3), stride=0), abut.ModelError, "stride"),
        (lambda g, x: g.concat([x, g.max_pool(x, 2)]), abut.ShapeError, "input 1"),
        (lambda g, x: g.concat([x, x], 4), np.exceptions.AxisError, "axis 4"),
        (lambda g, x: g.concat([x, x], "depth"), abut.ArgumentError, "depth"),
        (lambda g, x: g.split(x, 2), abut.ShapeError, "multiple of 2"),
        (lambda g, x: x + normal(7), abut.ShapeError, "broadcast"),
        (lambda g, x: x + np.ones(8, np.int64), abut.ModelError, "int64"),
        (lambda g, x: g.input("u", (2,), np.uint8) * (1 / 255), abut.DTypeError, "uint8 can hold"),
        (lambda g, x: g.input("u", (2,), np.uint8) + 256, abut.DTypeError, "input 1 is 256"),
        (lambda g, x: g.op("Gather", x, 0.5), abut.DTypeError, "int64 can hold"),
        (lambda g, x: g.input("z", (2,), free={"depth": "n"}), abut.ArgumentError, "depth"),
        (lambda g, x: g.input("z", (2,), free={1: "n"}), abut.ShapeError, "axis 1"),
        (lambda g, x: g.input("z", (2,), free={0: None}), abut.ArgumentError, "expected a name"),
        (lambda g, x: g.stack([x, x], 1.5), abut.ArgumentError, "axis is 1.5"),
        (lambda g, x: g.concat([x, x], dtype=np.int8), abut.DTypeError, "casts to int8"),
        (lambda g, x: g.op("Nonsense", x), abut.UnsupportedError, "Nonsense"),
        (lambda g, x: g.input("x", (1,)), abut.ArgumentError, "taken"),
        (lambda g, x: abut.Graph().relu(x), abut.ArgumentError, "another graph"),
        (lambda g, x: abut.load(g), abut.ModelError, "no outputs"),
    ],
)
def test_a_mistake_raises_where_it_is_made(mistake, error, words):
    g = abut.Graph()
    with pytest.raises(error, match=words):
        mistake(g, g.input("x", (1, 3, 8, 8)))


def test_a_copy_grows_apart_and_lists_its_nodes(tmp_path):
    g = abut.Graph()
    hidden = g.op("Relu", g.input("x", (2, 3)), name="hidden")
    twin = g.copy()
    g.output(1 - hidden)
    twin.output(normal(3) * twin["hidden"], "y")
    assert [node.op for node in g.nodes] == ["Relu", "Sub"]
    assert [node.op for node in twin.nodes] == ["Relu", "Mul"]
    twin.save(tmp_path / "twin.onnx")
    onnx.checker.check_model(tmp_path / "twin.onnx", full_check=True)
    inputs = {"x": normal(2, 3)}
    assert_close(abut.load(tmp_path / "twin.onnx").run(inputs), expected(twin, inputs))


def check_against_eager(build, eager, arrays, device, quants=None):
    g, inputs = abut.Graph(), {f"x{number}": x for number, x in enumerate(arrays)}
    quants = quants or [None] * len(arrays)
    parts = [
        g.input(name, x.shape, x.dtype, q)
        for (name, x), q in zip(inputs.items(), quants, strict=True)
    ]
    g.output(result := build(g, parts))
    check(g, inputs, device)
    np.testing.assert_array_equal(
        abut.load(g, device=device)(*arrays), getattr(eager, "values", eager)
    )
    assert result.spec.quant == getattr(eager, "quant", None)


@pytest.mark.parametrize("pad", ["center", "end"])
def test_padded_joins(pad, device):
    arrays = [normal(1, 2, 3, 6), normal(1, 3, 6, 5)]
    eager = abut.concatenate(arrays, 1, pad=pad, fill=7)
    check_against_eager(lambda g, parts: g.concat(parts, pad=pad, fill=7), eager, arrays, device)
    eager = abut.stack(arrays, 2, pad=pad)
    check_against_eager(lambda g, parts: g.stack(parts, 2, pad=pad), eager, arrays, device)


def test_a_pinwheel_with_a_hole(device):
    arrays = [
        normal(*shape, seed=seed) for seed, shape in enumerate([(2, 3), (3, 2), (2, 3), (3, 2)])
    ]
    origins = [(0, 0), (0, 3), (3, 2), (2, 0)]
    eager = abut.assemble(arrays, origins, fill=-1)
    check_against_eager(lambda g, parts: g.assemble(parts, origins, fill=-1), eager, arrays, device)


@pytest.mark.parametrize("quant", [None, abut.Quant(0.5, 3)])
def test_quantized_joins(quant, device):
    arrays = [
        np.arange(256, dtype=np.uint8).reshape(1, 4, 8, 8),
        np.full((1, 2, 6, 8), 9, np.uint8),
    ]
    quants = [abut.Quant(0.25, 100), abut.Quant(0.5, 3)]
    eager = abut.concatenate(
        list(map(abut.Quantized, arrays, quants)), 1, pad="center", quant=quant
    )
    check_against_eager(
        lambda g, parts: g.concat(parts, pad="center", quant=quant), eager, arrays, device, quants
    )


@pytest.mark.parametrize(
    ("build", "oracle"),
    [
        (
            lambda g, x: g.op("Where", g.op("Greater", x, 0), 5, -3.5),
            lambda x: np.where(x > 0, 5, -3.5).astype(np.float32),
        ),
        (lambda g, x: g.op("Where", g.op("Less", x, 0), 1, 2), lambda x: np.where(x < 0, 1, 2)),
        (lambda g, x: g.op("Gather", x, 1), lambda x: x[1]),
        (lambda g, x: g.op("Pow", x, 2), lambda x: x * x),
        (lambda g, x: g.op("ArgMax", x, keepdims=0) * 2.0, lambda x: x.argmax(0) * 2),
        (lambda g, x: g.relu(g.op("Cast", x, to=10)) * 2, lambda x: x.astype("f2").clip(0) * 2),
    ],
)
def test_bare_numbers_take_the_type_that_the_operator_gives_them(build, oracle):
    g, x = abut.Graph(), normal(3, 4)
    g.output(y := build(g, g.input("x", x.shape)), "y")
    check(g, {"x": x})
    np.testing.assert_array_equal(abut.load(g)(x), oracle(x), strict=True)
    assert y.spec.dtype == oracle(x).dtype


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float32])
def test_a_join_of_signed_and_unsigned_storage(dtype):
    arrays, quants = [np.uint8([1, 200]), np.int8([-100, 5])], [abut.Quant(1.0)] * 2
    eager = abut.concatenate(list(map(abut.Quantized, arrays, quants)), dtype=dtype)
    with pytest.raises(abut.DTypeError, match="int8 and uint8; expected dtype="):
        check_against_eager(lambda g, parts: g.concat(parts, 0), eager, arrays, "cpu", quants)
    check_against_eager(
        lambda g, parts: g.concat(parts, 0, dtype=dtype), eager, arrays, "cpu", quants
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.max_pool(x, 2),
        lambda g, x: g.op("Slice", x, [1], [3], [2]),
        lambda g, x: g.op("Pad", x, [0, 1, 0, 0, 0, 0, 1, 0], mode="edge"),
        lambda g, x: g.split(x, 2)[1],
    ],
)
def test_what_only_picks_values_keeps_their_quantization(build):
    g, x = abut.Graph("NHWC"), (normal(1, 4, 4, 2) * 40).astype(np.int8)
    stored = g.input("x", x.shape, x.dtype, abut.Quant(0.5, -100))
    g.output(g.dequantize(build(g, stored)), "after")
    g.output(build(g, g.dequantize(stored)), "before")
    np.testing.assert_array_equal(abut.load(g)(x)[0], expected(g, {"x": x})["before"])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda g, x: x + x,
        lambda g, x: 2 * x,
        lambda g, x: g.relu(x),
        lambda g, x: g.clip(x, 0, 6),
        lambda g, x: g.op("Max", x, 0),
        lambda g, x: g.op("Pad", x, [1, 1]),
        lambda g, x: g.op("Concat", x, g.input("y", (2,), np.int8, abut.Quant(2.0)), axis=0),
    ],
)
def test_what_would_misread_stored_values_is_refused(mistake):
    g = abut.Graph()
    with pytest.raises(abut.DTypeError, match=r"node .* quantized"):
        mistake(g, g.input("x", (2,), np.int8, abut.Quant(0.5, -100)))


@pytest.mark.parametrize("pad", ["center", "end"])
@pytest.mark.parametrize("join", ["concatenate", "stack"])
def test_padding_follows_a_free_axis(join, pad):
    g = abut.Graph()
    parts = [g.relu(g.input("a", (1, 4), free={1: "n"})), g.input("b", (2, 4))]
    g.output(getattr(g, join)(parts, "batch", pad=pad, fill=7))
    for width in (1, 4, 7):
        a, b = np.abs(normal(1, width)), normal(2, 4)
        check(g, {"a": a, "b": b})
        eager = getattr(abut, join)([a, b], 0, pad=pad, fill=7)
        np.testing.assert_array_equal(abut.load(g)(a, b), eager)


def test_origins_need_fixed_sizes_except_along_axes_that_every_part_spans():
    g = abut.Graph()
    x = g.input("x", (1, 2, 3), free={"batch": "n"})
    parts = [x, g.dense(x, np.eye(3, 400))]
    with pytest.raises(abut.UnsupportedError, match="axis 0 may have other sizes"):
        g.assemble(parts, [(0, 0, 0), (4, 0, 0)], fill=0)
    g.output(g.assemble(parts, [(0, 0, 0), (0, 1, 4)], fill=-1))
    want = np.full((5, 3, 404), -1, np.float32)
    want[:, :2, :3], want[:, 1:, 4:] = normal(5, 2, 3), normal(5, 2, 3) @ np.eye(3, 400)
    check(g, {"x": normal(5, 2, 3)})
    np.testing.assert_array_equal(abut.load(g)(normal(5, 2, 3)), want)
