"""Operators and rewrites that ONNX's own node tests do not reach."""

import numpy as np
import onnx
import pytest
import torch
from cases import floats, single, wild_grid
from onnx import TensorProto
from oracle import (
    assert_close,
    check,
    check_nodes,
    copied,
    expected,
    model_of,
    node,
    normal,
    parsed,
    weights,
)
from support import assert_same, random_array

import abut
from abut.frontends.onnx.importer import import_model
from abut.frontends.onnx.reading import read_model
from abut.passes.linear import simplify_convolutions

TYPES = ["bool", "int8", "uint16", "int32", "int64", "float16", "float64", "complex64"]


@pytest.mark.parametrize("dtype", TYPES)
def test_movement_of_every_type_is_exact(dtype, device):
    x = random_array((2, 6, 5), dtype)
    nodes = [
        node("Split", "x", "a b", axis=1, num_outputs=2),
        node("Transpose", "b", "t", perm=[0, 2, 1]),
        node("Reshape", "t shape", "r"),
        node("Pad", "a pads", "p"),
        node("Concat", "r p", "y", axis=1),
    ]
    constants = {"shape": [2, 3, 5], "pads": [0, 1, 0, 0, 0, 0]}
    got = abut.load(model_of(nodes, {"x": x}, "y", constants), device=device, fallback=False)(x)
    parts = [x[:, 3:].transpose(0, 2, 1).reshape(2, 3, 5), np.zeros((2, 1, 5), dtype), x[:, :3]]
    assert_same(got, np.concatenate(parts, 1))


@pytest.mark.parametrize(("new_axis", "axis"), [(0, -1), (1, 0), (1, 1), (1, -1)])
def test_concat_from_sequence(new_axis, axis, device):
    nodes = [
        node("Relu", "x", "a"),
        node("SequenceConstruct", "a x", "s"),
        node("SequenceInsert", "s a", "longer"),
        node("ConcatFromSequence", "longer", "y", axis=axis, new_axis=new_axis),
    ]
    check_nodes(nodes, {"x": normal(3, 4)}, "y", None, device)


def test_split_sizes():
    def sizes(extent, count):
        names = " ".join("abcd"[:count])
        model = model_of(
            [node("Split", "x", names, num_outputs=count)], {"x": normal(extent)}, names
        )
        return [len(part) for part in abut.load(model)(normal(extent))]

    assert sizes(10, 4) == [3, 3, 3, 1]
    assert sizes(4, 3) == [2, 2, 0]
    with pytest.raises(abut.ShapeError, match=r"\[2, 2, 2, -1\]"):
        sizes(5, 4)


@pytest.mark.parametrize(
    ("op", "opset", "attributes", "outputs"),
    [
        ("Split", 7, {"axis": 1, "split": [1, 3]}, "y z"),
        ("Split", 13, {"axis": -1}, "y z"),
        ("Slice", 9, {"starts": [1], "ends": [-1], "axes": [2]}, "y"),
        ("Pad", 7, {"pads": [0, 0, 1, 2, 0, 1, 0, 0], "value": 2.5}, "y"),
        ("Clip", 7, {"max": 0.5}, "y"),
        ("Squeeze", 11, {"axes": [0]}, "y"),
        ("Unsqueeze", 11, {"axes": [-1, 1]}, "y"),
        ("Upsample", 7, {"scales": [1.0, 1.0, 2.0, 1.5]}, "y"),
        ("Upsample", 7, {"scales": [1.0, 1.0, 2.0, 2.0], "mode": "linear"}, "y"),
        ("ReduceMean", 11, {"axes": [2, 3], "keepdims": 0}, "y"),
        ("ReduceLogSumExp", 11, {"axes": [1]}, "y"),
        ("TopK", 7, {"k": 2}, "y z"),
    ],
)
def test_old_spellings(op, opset, attributes, outputs):
    check(*single(op, {"a": (1, 4, 5, 6)}, outputs=outputs, opset=opset, **attributes))


def test_quantized_concat_has_its_parts_written_in_its_scale(device):
    nodes = [
        node("QuantizeLinear", "x tenth zero", "a"),
        node("QuantizeLinear", "x one zero", "b"),
        node(
            "QLinearConcat",
            "tenth zero a tenth zero b one zero",
            "y",
            axis=1,
            domain="com.microsoft",
        ),
    ]
    constants = {"tenth": np.float32(0.1), "one": np.float32(1), "zero": np.uint8(9)}
    (join,) = check_nodes(nodes, {"x": normal(2, 3, 8) * 9}, "y", constants, device).joins
    assert (join.name, join.bytes, join.copied_bytes) == ("y", 96, 0)


def test_qdq_model(device):
    def rounded(name):
        return [
            node("QuantizeLinear", f"{name} s z", f"{name}q"),
            node("DequantizeLinear", f"{name}q s z", f"{name}d"),
        ]

    nodes = [
        *rounded("x"),
        node("DequantizeLinear", "w ws", "wd", axis=0),
        node("Conv", "xd wd", "a"),
        node("MaxPool", "xd", "b", kernel_shape=[1, 1]),
        *rounded("a"),
        node("Concat", "ad b", "j", axis=1),
        node("QuantizeLinear", "j s z", "y"),
    ]
    # Powers of two keep every sum exact, so that no rounding tie can go two ways.
    constants = {
        "s": np.float32(1 / 16),
        "z": np.int8(-3),
        "w": random_array((2, 4, 1, 1), np.int8),
        "ws": floats(1 / 128, 1 / 256),
    }
    report = check_nodes(nodes, {"x": normal(2, 4, 5, 5)}, "y", constants, device)
    assert (copied(report), report.notes) == ({"j": 0}, [])


def test_float16_model(device):
    nodes = [
        node("Conv", "x w", "a"),
        node("Relu", "x", "b"),
        node("Concat", "a b x", "j", axis=1),
        node("Sigmoid", "j", "y"),
    ]
    inputs, constants = (
        {"x": normal(1, 4, 3, 3).astype(np.float16)},
        {"w": weights(3, 4, 1, 1).astype(np.float16)},
    )
    model = model_of(nodes, inputs, "y", constants)
    (product,) = check(model, inputs, device, tolerance=1e-3).products
    assert product.operands == "float32"  # a sum of four terms is not worth rounding


def test_shape_arithmetic_is_folded_for_each_shape(device):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape one", "width"),
        node("Div", "width two", "half"),
        node("Unsqueeze", "half axes", "halves"),
        node("Concat", "rest halves", "new", axis=0),
        node("Reshape", "x new", "r"),
        node("Cast", "half", "factor", to=TensorProto.FLOAT),
        node("Mul", "r factor", "y"),
    ]
    constants = {"one": np.int64(1), "two": np.int64(2), "axes": [0], "rest": [-1]}
    model = model_of(nodes, {"x": (np.float32, ("n", "n"))}, "y new", constants)
    loaded = abut.load(model, device=device, fallback=False)
    for shape in [(3, 4), (5, 10), (3, 4)]:
        assert_close(loaded.run({"x": normal(*shape)}), expected(model, {"x": normal(*shape)}))


def test_shapes_that_come_from_data(device):
    nodes = [
        node("Mul", "sizes two", "shape"),
        node("Relu", "x", "a"),
        node("Reshape", "a shape", "y"),
    ]
    model = model_of(nodes, {"x": normal(24), "sizes": (np.int64, (2,))}, "y", {"two": np.int64(2)})
    loaded = abut.load(model, device=device, fallback=False)
    for sizes in ([1, 6], [3, 2], [1, 6]):
        assert loaded(normal(24), np.array(sizes)).shape == (2 * sizes[0], 2 * sizes[1])


@pytest.mark.parametrize("threshold", [0.0, 1.5, 9.0])
def test_a_detectors_tail(threshold, device):
    nodes = [
        node("Abs", "boxes", "corners"),
        node("NonMaxSuppression", "corners scores most overlap least", "kept"),
        node("Gather", "kept two", "chosen", axis=1),
        node("Gather", "corners chosen", "found", axis=1),
        node("Mul", "found overlap", "y"),
        node("TopK", "scores k", "best where"),
        node("Greater", "best least", "above"),
        node("NonZero", "above", "positions"),
    ]
    constants = {
        "most": [150],
        "overlap": floats(0.4),
        "least": floats(threshold),
        "two": np.int64(2),
        "k": [20],
    }
    inputs = {"boxes": normal(1, 700, 4), "scores": normal(1, 3, 700).round(1)}
    check_nodes(nodes, inputs, "kept y best where positions", constants, device)


REWRITES = {
    "padding into a convolution": [
        node("Pad", "x pads", "p"),
        node("Conv", "p w3 b", "y", pads=[1, 0, 0, 1]),
    ],
    "scaling into a convolution": [
        node("Conv", "x w3", "c"),
        node("Add", "column c", "a"),
        node("Mul", "a column", "y"),
    ],
    "scaling along the width": [node("Conv", "x w1", "c"), node("Mul", "c b", "y")],
    "mean before": [
        node("Conv", "x w1 b", "c"),
        node("AveragePool", "c", "y", kernel_shape=[2, 2], strides=[2, 2]),
    ],
    "padded mean stays after": [
        node("Conv", "x w1 b", "c"),
        node(
            "AveragePool",
            "c",
            "y",
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
            count_include_pad=1,
        ),
    ],
    "mean after": [
        node("AveragePool", "x", "m", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
        node("Conv", "m w1 b", "y"),
    ],
    "mean between": [
        node("AveragePool", "x", "m", kernel_shape=[2, 2]),
        node("Conv", "m w1 b", "c"),
        node("AveragePool", "c", "y", kernel_shape=[2, 2], strides=[2, 2]),
    ],
    "an epilogue that broadcasts": [
        node("Conv", "x whole", "c"),
        node("Sigmoid", "c", "s"),
        node("Mul", "s x", "y"),
    ],
    "a prologue that broadcasts": [
        node("Add", "x batches", "a"),
        node("MaxPool", "a", "y", kernel_shape=[2, 2]),
    ],
    "squeeze and excite": [
        node("GlobalAveragePool", "x", "m"),
        node("HardSigmoid", "m", "s"),
        node("Mul", "s x", "e"),
        node("Conv", "e w1", "y"),
    ],
    "a tensor times itself": [node("Conv", "x w1", "c"), node("Mul", "c c", "y")],
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrites_keep_the_result(name, device):
    constants = {
        "pads": [0, 0, 1, 2, 0, 0, 0, 1],
        "w1": weights(6, 8, 1, 1),
        "w3": weights(6, 8, 3, 3),
        "whole": weights(8, 8, 6, 6),
        "b": normal(6),
        "column": normal(6, 1, 1),
        "batches": normal(3, 1, 1, 1),
    }
    check_nodes(REWRITES[name], {"x": normal(1, 8, 6, 6)}, "y", constants, device)


def test_a_bias_that_moves_has_a_name_of_its_own():
    constants = {"w1": weights(6, 8, 1, 1), "b": normal(6)}
    model = model_of(REWRITES["mean after"], {"x": normal(1, 8, 6, 6)}, "y", constants)
    network = import_model(read_model(model)).network
    simplify_convolutions(network)
    assert len({one.name for one in network.nodes}) == len(network.nodes) == 3


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 18, "mine" : 1]>
        main (float[3] x) => (float[3] y) { y = mine.twice(x) }
        <domain: "mine", opset_import: ["" : 18]> twice (a) => (b) { b = Add(a, a) }"""
    )
    check(model, {"x": normal(3)})


def test_whole_powers_are_exact(device):
    bases, exponents = np.mgrid[-7:8, 0:9].astype(np.float32)
    model, inputs = single("Pow", {"a": bases, "b": exponents})
    np.testing.assert_array_equal(
        abut.load(model, device=device).run(inputs)["y"], bases.astype(int) ** exponents.astype(int)
    )


@pytest.mark.parametrize("shape", [(2, 3, 5, 6), (2, 1, 4, 3, 5)])
def test_max_pool_with_indices(shape):
    sizes = [3] * (len(shape) - 2)
    check(
        *single(
            "MaxPool", {"a": shape}, outputs="y z", kernel_shape=sizes, pads=[1] * 2 * len(sizes)
        )
    )


@pytest.mark.parametrize(("op", "inputs"), [("Softmax", "c"), ("BatchNormalization", "c v v v v")])
def test_a_constant_takes_the_same_rule_as_data(op, inputs):
    nodes = [node(op, inputs, "s"), node("Add", "x s", "y")]
    constants = {"c": normal(2, 3, 4), "v": floats(1, 2, 3)}
    for outputs in ("y", "s y"):
        check_nodes(nodes, {"x": normal(2, 3, 4)}, outputs, constants, opset=11)


def test_operators_keep_their_old_meanings():
    check(*single("Hardmax", {"a": (2, 3, 4)}, opset=11))
    boxes = {"b": floats(1, 1, 5, 6).reshape(1, 4), "c": [0]}
    check(*single("RoiAlign", {"a": (1, 2, 8, 8)}, boxes, opset=11, output_width=2))


def test_cast_like_a_computed_half_rounds():
    nodes = [
        node("Abs", "h", "like"),
        node("CastLike", "x like", "c"),
        node("Cast", "c", "y", to=1),
    ]
    inputs = {"x": normal(9), "h": np.ones(1, np.float16)}
    got = abut.load(model_of(nodes, inputs, "y")).run(inputs)["y"]
    np.testing.assert_array_equal(got, inputs["x"].astype(np.float16))


@pytest.mark.parametrize(
    "source", ["r = Relu(x) a = Cast<to=1>(r)", "a = Cast<to=1>(x)", "a = Pow(two, x)"]
)
@pytest.mark.parametrize(
    "reader",
    [
        "s = SequenceConstruct(b) y = ConcatFromSequence<axis=0>(s)",
        "c = CastLike(large, b) y = Mul(b, c)",
        """y = If(flag) <then_branch = t () => (float[2] p) { p = Neg(b) },
                         else_branch = e () => (float[2] q) { q = Abs(b) }>""",
    ],
)
def test_a_float_that_is_made_from_a_half_stays_a_float(source, reader):
    model = parsed(
        f"(float16[2] x, bool flag) => (float[2] y) {{ {source} b = Mul(a, k) {reader} }}",
        k=np.float32(10_000),
        two=np.float32(2),
        large=100_000,
    )
    check(model, {"x": np.float16([10, 1.001]), "flag": np.array(True)})


def check_specials(model, inputs, device="cpu"):
    """Also where NaN and infinity are, which `check` cannot compare."""
    results = abut.load(model, device=device, fallback=False).run(inputs)
    for name, want in expected(model, inputs).items():
        np.testing.assert_allclose(results[name], want, rtol=2e-5, atol=1e-37, strict=True)


@pytest.mark.parametrize("alpha", [-1.0, -0.3, 2.0])
def test_celu(alpha, device):
    check(*single("Celu", {"a": (40,)}, alpha=alpha), device)


def test_special_powers():
    specials = floats(0, 0.5, 1, 2, 3, 65, 66, np.inf)
    specials = np.concatenate([specials, -specials, floats(np.nan)])
    check_specials(*single("Pow", {"a": specials[:, None], "b": specials}))
    check_specials(*single("Pow", {"a": specials}, {"b": np.float32(0.5)}))


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "align_corners"])
def test_linear_resizing_keeps_infinity(coordinates, device):
    options = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    x = floats(np.inf, 1).reshape(1, 1, 1, 2)
    check_specials(*single("Resize", {"a": x}, {"c": floats(1, 1, 1, 2)}, **options), device)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [1, 3, 6])
def test_top_k_takes_nan_for_the_largest(count, largest):
    x = np.float32([[1, np.nan, np.inf, -np.inf, 2, 0], [np.nan, 3, 3, 1, np.nan, 4]])
    # Against PyTorch, since where ONNX Runtime puts a NaN depends on its version.
    model, _ = single("TopK", {"a": x}, {"b": [count]}, outputs="y z", largest=largest)
    wanted = torch.tensor(x).sort(descending=bool(largest), stable=True)
    for result, whole in zip(abut.load(model)(x), wanted, strict=True):
        np.testing.assert_array_equal(result, whole[:, :count])


@pytest.mark.parametrize("stored", [np.uint8, np.int8, np.int16])
def test_nan_is_quantized_alike_in_data_and_in_constants(stored):
    x, parameters = floats(np.nan, 1, -np.inf), {"s": np.float32(1), "z": stored(9)}
    nodes = [node("QuantizeLinear", "x s z", "y"), node("QuantizeLinear", "c s z", "folded")]
    model, lowest = (
        model_of(nodes, {"x": x}, "y folded", parameters | {"c": x}),
        np.iinfo(stored).min,
    )
    for result in abut.load(model)(x):
        np.testing.assert_array_equal(result, [lowest, 10, lowest])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("down", [1.1, 2])
def test_scales_too_small_to_change_a_size(mode, down):
    check(*single("Resize", {"a": (1, 2, 4, 4)}, {"c": floats(1, 1, down, 1.2)}, mode=mode))


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, -(2**63)])
def test_a_backward_slice_with_an_open_end(end):
    nodes = [
        node("Slice", "x back end zero back", "y"),
        node("Shape", "x", "shape"),
        node("Slice", "shape back end zero back", "reversed"),
        node("Reshape", "x reversed", "r"),
        node("Transpose", "r", "z", perm=[1, 0]),
    ]
    x, constants = normal(4, 3), {"back": [-1], "end": [end], "zero": [0]}
    y, z = abut.load(model_of(nodes, {"x": x}, "y z", constants))(x)
    assert_close({"y": y}, expected(model_of(nodes[:1], {"x": x}, "y", constants), {"x": x}))
    np.testing.assert_array_equal(z, x.reshape(3, 4).T)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1, "pads": [1, 0, 0, 1]}),
        ("MaxPool", {"pads": [1, 0, 0, 0]}),
        ("MaxPool", {"outputs": "y z"}),
    ],
)
@pytest.mark.parametrize("shape", [(2, 5, 5, 5), (1, 20, 1, 16)])
def test_a_pool_larger_than_its_input(op, options, shape, device):
    check(*single(op, {"a": shape}, kernel_shape=[7, 7], strides=[7, 7], **options), device)
    model, inputs = single(op, {"a": shape}, kernel_shape=[7, 7], **options)
    with pytest.raises(abut.ShapeError, match="too small"):
        abut.load(model).run(inputs)


@pytest.mark.parametrize("most", [0, 1, 17, 2**63 - 1])
def test_suppression_keeps_images_and_classes_apart(most):
    scores = normal(3, 4, 90)
    scores[1, 2] = -1  # a class without candidates
    limits = {"c": [most], "d": floats(0.3), "e": floats(-0.5)}
    check(*single("NonMaxSuppression", {"a": (3, 90, 4), "b": scores}, limits))


@pytest.mark.parametrize(("power", "size"), [(1, 200_000), (2, 200_000), (2, 50)])
def test_a_gather_with_any_number_of_indices_from_shapes(power, size, device):
    # The squares of the positions are unevenly spaced.
    model = parsed(
        """(float[n] x) => (float[n] y, float[n] g) {
            size = Size(x) r = Range(zero, size, one) p = Pow(r, power) i = Mod(p, size)
            a = Relu(x) g = Gather(a, i) f = Cast<to=1>(size) d = Mul(a, f) y = Add(g, d)
        }""",
        zero=0,
        one=1,
        power=power,
    )
    assert not check(model, {"x": normal(size)}, device).numpy_nodes


@pytest.mark.parametrize("seed", range(8))
def test_constant_indices_are_taken_in_runs(seed):
    random = np.random.default_rng(seed)
    steps = random.integers(-2, 3, 30).repeat(random.integers(1, 100 if seed % 2 else 4, 30))
    indices = (steps.cumsum() % 600 - 300).astype(np.int32)[None]
    assert not check(*single("Gather", {"a": (2, 300)}, {"b": indices}, axis=1)).numpy_nodes


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_running_sums(dtype, exclusive, reverse):
    inputs, axis = {"a": (normal(2, 5, 3) * 9).astype(dtype)}, {"b": np.int64(-2)}
    check(*single("CumSum", inputs, axis, exclusive=exclusive, reverse=reverse))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_wild_positions_sample_zeros(mode, device):
    model, inputs = wild_grid(mode=mode)
    inputs["a"][..., 0, 0] = np.inf  # what is read in their place must not show
    assert not abut.load(model, device=device, fallback=False).run(inputs)["y"].any()


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_extreme_positions_with_ties_and_nan(op, last, device):
    x = np.random.default_rng(0).choice(floats(0, -0.0, 1, np.inf, -np.inf, np.nan), (50, 9))
    x[:2] = [[np.inf], [-np.inf]]
    find = getattr(np, op.lower())
    model, _ = single(op, {"a": x}, axis=1, keepdims=0, select_last_index=last)
    wanted = 8 - find(x[:, ::-1], 1) if last else find(x, 1)
    assert_same(abut.load(model, device=device)(x), wanted)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_inside_and_past_the_image(mode, ratio):
    regions = {"b": floats([1, 2, 9, 6], [-7, -3, 30, 4], [3, 3, 3, 3]), "c": [1, 0, 1]}
    options = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 2}
    check(*single("RoiAlign", {"a": (2, 5, 9, 11)}, regions, **options))


def test_integer_convolutions_are_exact():
    x, w, zero = random_array((2, 6, 9, 11), "u1"), random_array((4, 3, 3, 2), "u1"), np.uint8(121)
    options = {"group": 2, "strides": [2, 1], "dilations": [1, 3], "pads": [1, 0, 2, 1]}
    check(*single("ConvInteger", {"a": x}, {"b": w, "c": zero}, **options))
    values = [
        np.float32(0.5),
        zero,
        w,
        floats(1, 2, 4, 1),
        zero,
        np.float32(512),
        zero,
        np.int32([5, -900, 0, 7]),
    ]
    check(*single("QLinearConv", {"a": x}, dict(zip("bcdefghi", values, strict=True)), **options))


def test_a_position_that_float32_cannot_count_to():
    x = np.zeros(2**24 + 2, np.float32)
    x[-1] = 1
    assert abut.load(single("ArgMax", {"a": x})[0])(x) == 2**24 + 1


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [1, 7])
def test_top_k_of_many_with_ties_and_nan(count, largest):
    x = np.round(normal(4, 203) * 3)
    x[1, -1], x[2, 3:], x[3] = np.nan, np.nan, 0
    keys = np.nan_to_num(x, nan=99) * (-1 if largest else 1)
    model, inputs = single("TopK", {"a": x}, {"b": [count]}, "y z", largest=largest)
    np.testing.assert_equal(abut.load(model).run(inputs)["z"], keys.argsort(stable=True)[:, :count])
