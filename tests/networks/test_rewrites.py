"""The operators of com.microsoft, and those on quantized tensors, against ONNX Runtime."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import single
from onnxruntime import quantization
from oracle import assert_close, check, expected, model_of, node, normal, weights
from support import random_array

import abut

ROWS, WIDTH = (2, 5, 16), (16,)


def microsoft(op, inputs, constants=None, outputs="y", **attributes):
    return single(op, inputs, constants, outputs, domain="com.microsoft", **attributes)


def lengths(*values):
    return np.array(values, np.int32)


KEPT = (np.arange(5) < lengths(5, 3)[:, None]).astype(np.int32)
CONVOLUTION = {"a": (1, 4, 6, 6), "b": (5, 4, 3, 3), "c": (5,)}
TABLES = {"c": (9, 16), "d": (7, 16), "f": WIDTH, "g": WIDTH}
PROJECTED, SEPARATE = {"a": ROWS, "b": weights(16, 48), "c": (48,)}, dict.fromkeys("abc", ROWS)
PAST, ANGLES = (2, 2, 3, 8), (12, 4)
CASES = {
    "FusedConv": (CONVOLUTION | {"d": (1, 5, 4, 4)}, {"activation": "Relu"}),
    "FusedConv, clipped": (CONVOLUTION, {"activation": "Clip", "activation_params": [0.0, 6.0]}),
    "FusedConv, hard": (
        CONVOLUTION,
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ),
    "FusedGemm": (
        {"a": (3, 5), "b": (4, 5), "c": (4,)},
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    "FusedMatMul": ({"a": (2, 5, 3), "b": (4, 5)}, {"transA": 1, "transB": 1, "alpha": 0.3}),
    "FusedMatMul, batches": (
        {"a": (5, 2, 3), "b": (4, 2, 3)},
        {"transBatchA": 1, "transBatchB": 1, "transB": 1},
    ),
    "TransposeMatMul": ({"a": (5, 3), "b": (2, 5)}, {"transA": 1, "transB": 1}),
    "Gelu": ({"a": ROWS}, {}),
    "BiasGelu": ({"a": ROWS, "b": WIDTH}, {}),
    "FastGelu": ({"a": ROWS, "b": WIDTH}, {}),
    "QuickGelu": ({"a": ROWS}, {"alpha": 1.0}),
    "GridSample": ({"a": (1, 2, 4, 4), "b": (1, 3, 3, 2)}, {"mode": "bilinear"}),
    "Trilu": ({"a": ROWS}, {"upper": 0}),
    "GatherND": ({"a": ROWS, "b": np.array([[1, 4]])}, {}),
    "ExpandDims": ({"a": ROWS, "b": np.array(-1, np.int32)}, {}),
    "SkipLayerNormalization": (
        {"a": ROWS, "b": ROWS, "c": WIDTH, "d": WIDTH, "e": WIDTH},
        {"outputs": "y - - sum", "epsilon": 0.1},
    ),
    "SkipSimplifiedLayerNormalization": (
        {"a": ROWS, "b": (5, 16), "c": WIDTH},
        {"outputs": "y - - sum"},
    ),
    "EmbedLayerNormalization": (
        {"a": KEPT * 8, "b": 1 - KEPT, "e": (2, 16), "h": KEPT} | TABLES,
        {"outputs": "y lengths sum"},
    ),
    "EmbedLayerNormalization, placed": (
        {"a": KEPT, "i": lengths([6, 2, 0, 1, 1])} | TABLES,
        {"outputs": "y lengths"},
    ),
    "Attention": (PROJECTED | {"d": lengths(5, 2)}, {"num_heads": 2}),
    "Attention, with starts": (
        PROJECTED | {"d": lengths(5, 4, 1, 2)},
        {"num_heads": 2, "scale": 0.2},
    ),
    "Attention, masked": (
        PROJECTED | {"d": KEPT, "f": (1, 2, 5, 5)},
        {"num_heads": 2, "mask_filter_value": -3.0},
    ),
    "Attention, masked by row": (
        PROJECTED | {"d": (normal(2, 5, 5) > 0).astype(np.int32)},
        {"num_heads": 2},
    ),
    "Attention, with a past": (
        PROJECTED | {"e": (2, *PAST)},
        {"num_heads": 2, "unidirectional": 1, "outputs": "y present"},
    ),
    "Attention, unequal": (PROJECTED, {"num_heads": 2, "qkv_hidden_sizes": [12, 12, 24]}),
    "MultiHeadAttention": (SEPARATE | {"d": (48,), "e": KEPT, "f": (2, 1, 5, 5)}, {"num_heads": 2}),
    "MultiHeadAttention, across": ({"a": ROWS, "b": PAST, "c": PAST, "d": (48,)}, {"num_heads": 2}),
    "MultiHeadAttention, with a past": (
        SEPARATE | {"e": lengths(8, 6), "g": PAST, "h": PAST},
        {"num_heads": 2, "unidirectional": 1, "outputs": "y keys values"},
    ),
    "RotaryEmbedding": ({"a": ROWS, "b": KEPT.astype(np.int64) * 7, "c": ANGLES, "d": ANGLES}, {}),
    "RotaryEmbedding, in part": (
        {"a": (2, 3, 5, 16), "b": np.array([4]), "c": ANGLES, "d": ANGLES},
        {"interleaved": 1, "rotary_embedding_dim": 8, "num_heads": 3},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_float_operators(name):
    inputs, attributes = CASES[name]
    check(*microsoft(name.partition(",")[0], inputs, {}, **attributes), tolerance=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
        {"softcap": 0.5, "scale": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("length", "past", "lasts", "is_packed"),
    [(5, 0, (4, 4), False), (1, 6, (6, 6), True), (1, 9, (6, 3), False), (3, 4, (6,), False)],
    ids=["prompt", "step", "spare rows", "later prompt"],
)
def test_grouped_attention(length, past, lasts, is_packed, options):
    batch = len(lasts)
    rows = (
        {"a": (batch, length, 128)}
        if is_packed
        else {"a": (batch, length, 64), "b": (batch, length, 32), "c": (batch, length, 32)}
    )
    filled = np.arange(past)[:, None] <= lengths(*lasts).reshape(-1, 1, 1, 1) - length
    pasts = {name: normal(batch, 2, past, 16, seed=ord(name)) * filled for name in "de"}
    inputs = rows | pasts | {"f": lengths(*lasts), "g": np.array(max(lasts) + 1, np.int32)}
    inputs |= {"h": (12, 8), "i": (12, 8)} if "do_rotary" in options else {}
    model, inputs = microsoft(
        "GroupQueryAttention", inputs, {}, "y keys values", num_heads=4, kv_num_heads=2, **options
    )
    check(model, inputs, tolerance=1e-4)


def test_an_option_that_a_rewrite_lacks_is_refused():
    with pytest.raises(abut.UnsupportedError, match=r"com.microsoft.Attention.*with do_rotary"):
        abut.load(microsoft("Attention", PROJECTED, num_heads=2, do_rotary=1)[0])
    with pytest.raises(abut.ModelError, match=r"num_heads is 2\.0; expected int"):
        abut.load(microsoft("Attention", PROJECTED, num_heads=2.0)[0])


def small_network():
    nodes = [
        node("Conv", "x w b", "c", pads=[1] * 4),
        node("Sigmoid", "c", "s"),
        node("Mul", "c s", "m"),
        node("Conv", "m v", "d"),
        node("LeakyRelu", "d", "l"),
        node("Add", "m l", "a"),
        node("Concat", "a m", "j", axis=1),
        node("AveragePool", "j", "p", kernel_shape=[2, 2]),
        node("GlobalAveragePool", "p", "g"),
        node("Flatten", "g", "f"),
        node("Gemm", "f k z", "e"),
        node("MatMul", "e u", "y"),
    ]
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "v": (8, 8, 1, 1), "k": (16, 5), "z": (5,), "u": (5, 4)}
    inputs = {"x": normal(1, 3, 12, 12)}
    model = model_of(nodes, inputs, "y", {name: normal(*x) for name, x in shapes.items()}, 17)
    return onnx.shape_inference.infer_shapes(model), inputs


def test_what_onnx_runtime_saves_after_its_optimisers(tmp_path):
    (model, inputs), options = small_network(), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "m.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert "FusedConv" in {one.op_type for one in onnx.load(path).graph.node}
    assert_close(abut.load(path, fallback=False).run(inputs), expected(model, inputs))


@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_models(form, per_channel, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    (model, inputs), path = small_network(), tmp_path / "m.onnx"
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, **options)
    else:
        samples = iter([inputs])
        reader = type(
            "Reader",
            (quantization.CalibrationDataReader,),
            {"get_next": lambda _: next(samples, None)},
        )
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(
            model, path, reader(), quantization.QuantFormat[form], **options
        )
    for x in (inputs["x"], inputs["x"] * 0):
        check(onnx.load(path), {"x": x}, tolerance=2e-2)


def test_integer_products_are_exact(device):
    a, b = random_array((2, 5, 300), "u1") + 128, random_array((300, 7), "i1") - 64
    zeros = {"c": np.uint8(3), "d": np.arange(7, dtype=np.int8)}
    model, _ = single("MatMulInteger", {"a": a, "b": b}, zeros)
    wanted = (a.astype(np.int32) - 3) @ (b.astype(np.int32) - zeros["d"])
    assert_close(abut.load(model, device=device).run({"a": a, "b": b}), {"y": wanted})
