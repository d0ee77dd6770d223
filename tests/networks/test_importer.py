"""Files that ONNX Runtime loads, though they are old, loose or unusual."""

import numpy as np
import onnx
import pytest
from cases import floats, single
from onnx import helper, numpy_helper
from oracle import (
    assert_close,
    check,
    expected,
    model_of,
    node,
    normal,
    parsed,
    weights,
)

import abut
import abut.ort

IMAGE = {"x": normal(1, 3, 8, 8)}


def test_a_declared_output_size_may_be_stale():
    model = parsed(
        """(float[1, 3, h, w] x) => (float[128, 4] y) {
            c = Conv<strides = [8, 8]>(x, k) t = Transpose<perm = [2, 3, 0, 1]>(c)
            y = Reshape(t, s) }""",
        k=weights(8, 3, 8, 8),
        s=[-1, 4],
    )
    for size in ((64, 64), (32, 48)):
        check(model, {"x": normal(1, 3, *size)})


@pytest.mark.parametrize(
    "text",
    [
        "t = Shape(x) s = Mul(t, twice) y = Resize(x, nothing, nothing, s)",
        """s = Shape(x) f = Cast<to=1>(s) m = Mul(f, more) r = Floor(m) n = Cast<to=7>(r)
        y = Resize(x, , , n)""",
    ],
    ids=["as tf2onnx writes it", "as torchvision does"],
)
def test_resizes_that_inference_rejects(text):
    constants = {"nothing": floats(), "twice": [1, 1, 2, 2], "more": floats(1, 1, 1.5, 1.5)}
    check(parsed(f"(float[1, 3, h, w] x) => (y) {{ {text} }}", 17, **constants), IMAGE)


@pytest.mark.parametrize("shape", [(2, 32), (2, 32, 1), (2, 32, 2)])
@pytest.mark.parametrize("window", ["", "window"])
def test_short_time_transforms(shape, window):
    onesided = int(shape[2:] != (2,))
    text = f"""(float{list(shape)} x) => (y) {{
        y = STFT<onesided = {onesided}>(x, step, {window}, size) }}"""
    check(parsed(text, 17, step=4, size=8, window=normal(8)), {"x": normal(*shape)})


@pytest.mark.parametrize(("opset", "axis"), [(17, ""), (17, "axis = 2,"), (20, "")])
@pytest.mark.parametrize("options", ["inverse = 0", "inverse = 1", "onesided = 1"])
def test_fourier_transforms(opset, axis, options):
    shape = [2, 5, 6, 1 + ("inverse" in options)]
    for length in ("", ", size"):
        text = f"(float{shape} x) => (y) {{ y = DFT<{axis} {options}>(x{length}) }}"
        check(parsed(text, opset, size=8), {"x": normal(*shape)})


OLD = {
    "ImageScaler": (8, {"scale": 1 / 255, "bias": [0.0, 0.1, 0.2]}),
    "Crop": (8, {"border": [1, 2, 0, 3]}),
    "Crop to a size": (8, {"border": [1, 2, 0, 0], "scale": [3, 4]}),
    "Affine": (8, {"alpha": 2.0, "beta": 0.5}),
    "Scale": (8, {"scale": 3.0}),
    "ScaledTanh": (8, {"alpha": 2.0, "beta": 0.5}),
    "ParametricSoftplus": (8, {"alpha": 2.0, "beta": 0.5}),
    "ThresholdedRelu": (8, {"alpha": 0.5}),
    "MeanVarianceNormalization": (8, {}),
    "MeanVarianceNormalization across": (8, {"across_channels": 1, "normalize_variance": 0}),
    "GlobalLpPool": (8, {"p": 3}),
    "LogSoftmax": (11, {"axis": 2}),
    "Hardmax": (11, {}),
}


@pytest.mark.parametrize("name", OLD)
def test_old_operators(name):
    opset, attributes = OLD[name]
    check(*single(name.split()[0], {"a": IMAGE["x"]}, opset=opset, **attributes))


@pytest.mark.parametrize("opset", [1, 2, 3, 4, 5, 6])
def test_opsets_before_7(opset):
    """ONNX Runtime has few of those operators, so it gets the same network in a later opset."""

    def network(opset):
        old = {"broadcast": 1} if opset < 7 else {}
        spent = {"consumed_inputs": [0]} if opset < 6 else {}
        testing = {"is_test": 1} if opset < 7 else {}
        nodes = [
            node("Conv", "x w", "c", kernel_shape=[3, 3]),
            node("BatchNormalization", "c b b b v", "n", **testing, **spent),
            node("Mul", "n b", "m", axis=1, **old) if old else node("Mul", "n column", "m"),
            node("Relu", "m", "r", **spent),
            node("Dropout", "r", "d", **testing),
            node("Concat", "d n", "j", axis=1),
            node("AveragePool", "j", "p", kernel_shape=[6, 6]),
            node("Reshape", "p", "f", shape=[1, 8]) if opset < 5 else node("Reshape", "p s", "f"),
            node("Gemm", "f k b", "g", **old),
            node("Softmax", "g", "y"),
        ]
        constants = {"w": weights(4, 3, 3, 3), "b": normal(4), "v": floats(1, 2, 3, 4)}
        constants |= {"column": normal(4).reshape(4, 1, 1), "s": [1, 8], "k": normal(8, 4)}
        return model_of(nodes, IMAGE, "y", constants, opset)

    assert_close(abut.load(network(opset)).run(IMAGE), expected(network(7), IMAGE))


EARLY = {
    "Add<broadcast = 1, axis = 1>(x, v)": lambda x, v: x + v[:, None, None],
    "Sub<broadcast = 1>(x, v)": lambda x, v: x - v,
    "Pow<broadcast = 1, axis = 2>(x, v)": lambda x, v: x ** v[:, None],
    "PRelu(x, v)": lambda x, v: np.where(x < 0, x * v[:, None, None], x),
    'Cast<to = "INT32">(x)': lambda x, v: x.astype(np.int32),
    "Concat(x, x)": lambda x, v: np.concatenate([x, x], 1),
    "Pad<paddings = [0, 0, 1, 0, 0, 0, 0, 2]>(x)": lambda x, v: np.pad(
        x, [(0, 0), (0, 0), (1, 0), (0, 2)]
    ),
    "Upsample<height_scale = 2.0, width_scale = 1.0>(x)": lambda x, v: x.repeat(2, 2),
    "GlobalLpPool<p = 1.0>(x)": lambda x, v: abs(x).sum((2, 3), keepdims=True),
}


@pytest.mark.parametrize("call", EARLY)
def test_the_first_opset_with_a_free_batch_axis(call):
    model = parsed(f"(float[N, 3, 3, 3] x, float[3] v) => (y) {{ y = {call} }}", 1)
    x, v = 3 * normal(2, 3, 3, 3), floats(1, 2, 3)
    assert_close(abut.load(model).run({"x": x, "v": v}), {"y": EARLY[call](x, v)})


def test_a_batch_norm_for_each_pixel():
    parameters = dict(zip("bcde", abs(normal(4, 3, 8, 8)), strict=True))
    check(*single("BatchNormalization", {"a": (2, 3, 8, 8)}, parameters, opset=7, spatial=0))


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_layer_norms_before_their_opset(op):
    check(*single(op, {"a": (2, 3, 4)}, {"b": normal(3, 4)}, opset=14, axis=1, epsilon=0.1))


def test_a_batch_norm_with_momentum_inside_a_branch():
    """PyTorch always writes `momentum`, which does not mean training."""
    branch = "g () => (t) { t = BatchNormalization<momentum = 0.9>(x, s, s, s, v) }"
    text = f"""(float[1, 3, 8, 8] x, bool c) => (y) {{
        y = If(c) <then_branch = {branch}, else_branch = {branch}> }}"""
    check(parsed(text, 13, s=normal(3), v=floats(1, 2, 3)), IMAGE | {"c": np.array(True)})


@pytest.mark.parametrize("opset", [10, 11])
def test_one_hot_with_its_depth_in_a_vector(opset, device):
    constants = {"b": [4], "c": floats(-1, 2)}
    check(*single("OneHot", {"a": np.array([[0, 3], [9, 1]])}, constants, opset=opset), device)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parsed("(float[2, 3] x) => (y) { y = Add(x, sparse) }")
    parts = (
        numpy_helper.from_array(floats(4, 5), "sparse"),
        numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    check(model, {"x": normal(2, 3)})


WITH_FUNCTIONS = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
    main (float[400] x) => (y, z) { y = local.Outer(x) z = local.Outer<slope = 0.1>(x, x) }
    <domain: "local", opset_import: ["local" : 1, "other" : 1, "" : 17]>
    Outer <slope: float = 0.5> (a, low) => (b) {
        c = other.Inner<alpha: float = @slope>(a) b = Clip(c, ) }
    <domain: "other", opset_import: ["" : 17]>
    Inner <alpha> (a) => (b) {
        k = Constant<value = float[1] {2}>()
        c = LeakyRelu<alpha: float = @alpha>(a) b = Mul(c, k) }"""


def test_functions_with_defaults_imports_and_external_data(tmp_path):
    model, x = onnx.parser.parse_model(WITH_FUNCTIONS.replace("Clip(c, )", "Clip(c)")), normal(400)
    model.functions[1].node[0].attribute[0].t.CopyFrom(
        numpy_helper.from_array(factor := normal(400, seed=1))
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True)
    wanted = {
        name: np.where(x < 0, x * slope, x) * factor for name, slope in (("y", 0.5), ("z", 0.1))
    }
    assert len(list(tmp_path.iterdir())) == 2
    assert_close(abut.load(tmp_path / "m.onnx").run({"x": x}), wanted)


def test_a_function_may_be_called_without_an_optional_input():
    text = """<ir_version: 10, opset_import: ["" : 17, "local" : 1]>
        main (float[4] x, float top) => (y, z) { y = local.F(x) z = local.F(x, , top) }
        <domain: "local", opset_import: ["" : 17]>
        F (a, low, high) => (b) { b = Clip(a, low, high) }"""
    check(onnx.parser.parse_model(text), {"x": normal(4), "top": np.array(0.1, np.float32)})


@pytest.mark.parametrize(("calls", "words"), [(0, "nest deeper"), (9, "the limit is 1,000,000")])
def test_functions_that_never_end_or_that_explode_are_refused_at_once(calls, words):
    body = " ".join(f"v{n + 1} = local.F{{inner}}(v{n})" for n in range(calls or 1))
    text = (
        '<ir_version: 10, opset_import: ["local" : 1]> main (float x) => (y) { y = local.F20(x) }'
    )
    for level in range(21):
        nodes = body.format(inner=level - bool(calls)) if level else f"v{calls or 1} = Neg(v0)"
        text += '<domain: "local", opset_import: ["" : 17]>'
        text += f" F{level} (v0) => (v{calls or 1}) {{ {nodes} }}"
    with pytest.raises(abut.UnsupportedError, match=words):
        abut.load(onnx.parser.parse_model(text))


def test_external_data_without_a_length(tmp_path):
    constants = {"b": normal(400), "c": normal(400, seed=1)}
    model, inputs = single("Sum", {"a": (400,)}, constants)
    wanted = expected(model, inputs)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    for tensor in model.graph.initializer:
        assert tensor.external_data.pop().key == "length"
    assert_close(abut.load(model, external_data=tmp_path).run(inputs), wanted)


def test_an_initializer_that_is_also_an_input_can_be_fed():
    x, gain = normal(4), floats(3)
    proto = model_of([node("Mul", "x gain", "y")], {"x": x, "gain": gain}, "y", {"gain": floats(2)})
    session, model = abut.ort.InferenceSession(proto.SerializeToString()), abut.load(proto)
    assert [one.name for one in session.get_overridable_initializers()] == ["gain"]
    assert [[port.name for port in ports] for ports in (model.inputs, model.defaults)] == [
        ["x"],
        ["gain"],
    ]
    for inputs in ({"x": x}, {"x": x, "gain": gain}, {"gain": -gain, "x": x}, {"x": x}):
        assert_close({"y": session.run(None, inputs)[0]}, expected(proto, inputs))
    with pytest.raises(abut.DTypeError, match="'gain'"):
        model.run({"x": x, "gain": np.ones(1)})


def test_an_optional_input_may_be_left_out():
    model = parsed(
        """(float[4] x, optional(float[4]) extra) => (y) { has = OptionalHasElement(extra)
            y = If(has) <then_branch = t () => (a) { e = OptionalGetElement(extra) a = Add(x, e) },
                         else_branch = e () => (b) { b = Neg(x) }> }"""
    )
    loaded, x = abut.load(model, fallback=False), normal(4)
    for inputs in ({"x": x}, {"x": x, "extra": x}):
        assert_close(loaded.run(inputs), expected(model, inputs))
    with pytest.raises(abut.DTypeError, match="'extra' has dtype float64"):
        loaded.run({"x": x, "extra": np.ones(4)})


def test_sequences_in_and_out():
    model = parsed(
        """(seq(float) parts, int64 place) => (rest, y) {
            rest = SequenceErase(parts, place) part = SequenceAt(parts, place) y = Relu(part) }"""
    )
    loaded, parts = abut.load(model, fallback=False), [normal(2), normal(3), normal(4)]
    rest, y = loaded(parts, np.array(-2))
    np.testing.assert_equal((rest, y), (parts[::2], np.maximum(parts[1], 0)))
    assert len(parts) == 3 and not np.shares_memory(rest[0], parts[0])
    with pytest.raises(abut.ShapeError, match="index is 3"):
        loaded(parts, np.array(3))
    with pytest.raises(abut.DTypeError, match="'parts' has dtype int64"):
        loaded([np.arange(3)], np.array(0))


def test_a_split_into_a_sequence_is_taken_apart():
    text = """(float[5, 4] x) => (y) { parts = SplitToSequence(x, sizes) a = SequenceAt(parts, last)
        b = Relu(a) longer = SequenceInsert(parts, b) y = ConcatFromSequence<axis = 0>(longer) }"""
    assert not check(parsed(text, sizes=[2, 3], last=-1), {"x": normal(5, 4)}).numpy_nodes


@pytest.mark.filterwarnings("ignore::abut.FallbackWarning")
@pytest.mark.parametrize("labels", [[2, 5, 7], ["a", "b", "c"]])
def test_a_classifier_with_a_zip_map(labels):
    ml, is_text = {"domain": "ai.onnx.ml"}, isinstance(labels[0], str)
    linear = {
        "coefficients": normal(12).tolist(),
        "intercepts": [0.0, 0.5, 1.0],
        "post_transform": "SOFTMAX",
    }
    nodes = [
        node("Scaler", "x", "scaled", offset=[1.0], scale=[2.0], **ml),
        node(
            "LinearClassifier",
            "scaled",
            "label p",
            **linear,
            **ml,
            **{f"classlabels_{'strings' if is_text else 'ints'}": labels},
        ),
        node(
            "ZipMap",
            "p",
            "y",
            **ml,
            **{f"classlabels_{'strings' if is_text else 'int64s'}": labels},
        ),
    ]
    model = model_of(nodes, inputs := {"x": normal(2, 4)}, "label y")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    session, wanted = abut.ort.InferenceSession(model.SerializeToString()), expected(model, inputs)
    label, rows = session.run(None, inputs)
    assert label.tolist() == wanted["label"].tolist()
    assert rows == [pytest.approx(row, 1e-5) for row in wanted["y"]]
    assert session.get_outputs()[1].type.startswith("seq(map(")


@pytest.mark.parametrize("sensitive", [0, 1])
def test_normalising_strings(sensitive):
    options = {
        "stopwords": ["the", "É"],
        "case_change_action": "UPPER",
        "is_case_sensitive": sensitive,
    }
    x = np.array([["The", "the", "é", "straße ist"]], object)
    model, inputs = single("StringNormalizer", {"a": x}, **options)
    kept = ["STRAßE IST"] if not sensitive else ["THE", "É", "STRAßE IST"]
    assert abut.load(model).run(inputs)["y"].tolist() == [kept]


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": 1.0, "high": 4.0}, 2.5, 0.866),
        ("Bernoulli", {}, 0.1, 0.3),
    ],
)
def test_random_numbers_are_drawn_anew_and_follow_a_seed(op, attributes, mean, deviation):
    proto, inputs = single(op, {}, {"a": np.full(40_000, 0.1, np.float32)}, seed=5.0, **attributes)
    model = abut.load(proto, fallback=False)
    first, second = (model.run(inputs)["y"] for _ in range(2))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], 0.05)
    assert (first != second).any() and (first == abut.load(proto).run(inputs)["y"]).all()


def test_a_multinomial_and_a_dropout_in_training():
    scores = np.log(floats([0.1, 0.6, 0.3]))
    draws = abut.load(single("Multinomial", {"a": scores}, sample_size=20_000, seed=1.0)[0])(scores)
    np.testing.assert_allclose(np.bincount(draws[0]) / 20_000, [0.1, 0.6, 0.3], 0.1)
    x, training = np.ones(20_000, np.float32), {"b": np.float32(0.75), "c": np.array(True)}
    y, mask = abut.load(single("Dropout", {"a": x}, training, "y z", seed=1)[0])(x)
    assert (y == 4 * mask).all() and abs(mask.mean() - 0.25) < 0.02
