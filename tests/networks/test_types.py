"""Kernels compute with every type as NumPy does, and folding gives what the kernels give."""

import math

import numpy as np
import pytest
from cases import single
from onnx import helper
from oracle import assert_close, check, check_nodes, model_of, node, normal
from support import assert_same, random_array

import abut

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
# Compiling for a GPU is slow, so the quick tests give it one type of each way of holding one.
ON_GPUS = {"bool", "int8", "uint16", "uint32", "int64", "float64"}


def pairs(types):
    """Of a type and a device. The slow tests have the pairs that the quick ones lack."""
    return pytest.mark.parametrize(
        ("dtype", "device"),
        [
            pytest.param(x, one, marks=() if one == "cpu" or x in ON_GPUS else pytest.mark.slow)
            for x in types
            for one in ("cpu", "vulkan", "opencl", "cuda")
        ],
        indirect=["device"],
    )


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [0, 1, 2, 3, 7, 31, 64, high // 2 + 1, high - 1, high, -1, -2, -7, low + 1, low]
    return np.array([number for number in numbers if number >= low], dtype)


def both_ways(nodes, inputs, device, opset=28):
    """The outputs of kernels, once they are known to equal those of folding."""
    outputs = " ".join(one.output[0] for one in nodes)
    model = abut.load(model_of(nodes, inputs, outputs, None, opset), device=device, fallback=False)
    results = model.run(inputs)
    assert not model.explain(inputs).numpy_nodes
    assert_close(abut.load(model_of(nodes, {}, outputs, inputs, opset)).run({}), results)
    return results


def wrapped(numbers, dtype):
    return np.array(numbers % 2**64, np.uint64).astype(dtype)


@pairs(INTEGERS)
def test_integer_arithmetic(dtype, device):
    a, b = extremes(dtype)[:, None], extremes(dtype)
    x, y, bits = a.astype(object), b.astype(object), 8 * a.itemsize
    divisor, fits = np.where(b == 0, 1, y), (b >= 0) & (b < bits)
    quotient = abs(x) // abs(divisor) * np.where((x < 0) == (y < 0), 1, -1) * (b != 0)
    cases = {
        "Sub": (x - y, {}),
        "Mul": (x * y, {}),
        "Div": (quotient, {}),
        "Mod": (x % divisor, {}),
        "Mod fmod": ((x - quotient * y) * (b != 0), {"fmod": 1}),
        "Max": (np.maximum(x, y), {}),
        "BitwiseXor": (x ^ y, {}),
        "BitShift": (np.where(fits, x << (y * fits), 0), {"direction": "LEFT"}),
        "BitShift right": (x >> np.where(fits, y, 64), {"direction": "RIGHT"}),
    }
    nodes = [
        node(name.split()[0], "a b", name.replace(" ", "_"), **options)
        for name, (_, options) in cases.items()
    ]
    *results, less, size = both_ways(
        [*nodes, node("Less", "a b", "less"), node("Abs", "a", "size")], {"a": a, "b": b}, device
    ).values()
    for result, (wanted, _) in zip(results, cases.values(), strict=True):
        assert_same(result, wrapped(wanted, dtype))
    assert_same(less, a < b)
    assert_same(size, abs(a))


@pairs(["int32", "int64"])
def test_integer_powers(dtype, device):
    bases, exponents = (
        np.arange(-3, 4, dtype=dtype)[:, None],
        np.array([-3, -2, 0, 1, 7, 18], dtype),
    )
    (result,) = both_ways([node("Pow", "a b", "y")], {"a": bases, "b": exponents}, device).values()
    wanted = [[int(x**n) if x or n >= 0 else 0 for n in exponents.tolist()] for x in range(-3, 4)]
    assert_same(result, np.array(wanted, dtype))


@pairs(["bool", *INTEGERS, "float32", "float64"])
def test_casts(dtype, device):
    x = extremes(dtype) if dtype in INTEGERS else np.array([0, 0.5, 1, 2.9, 127.5] * 3, dtype)
    targets = ["bool", *INTEGERS, "float32", "float64"]
    targets = [one for one in targets if device == "cpu" or one in {*ON_GPUS, "float32"}]
    nodes = [node("Cast", "x", t, to=helper.np_dtype_to_tensor_dtype(np.dtype(t))) for t in targets]
    for target, result in both_ways(nodes, {"x": x}, device).items():
        assert_same(result, x.astype(target))


@pairs(["bool", "int8", "uint8", "int32", "uint32", "int64", "float64"])
def test_reductions(dtype, device):
    x = (random_array((3, 70, 5), "int8") - 64).astype(dtype)
    nodes = [node("ReduceMax", "x axes", "most"), node("ReduceMin", "x", "least")]
    wanted = {"most": x.max(1, keepdims=True), "least": x.min(keepdims=True)}
    if x.itemsize >= 4:
        nodes += [node("ReduceSum", "x axes", "sum"), node("CumSum", "x axes", "sums")]
        wanted |= {"sum": x.sum(1, x.dtype, keepdims=True), "sums": x.cumsum(1, x.dtype)}
    if dtype != "bool":
        nodes.append(node("ArgMin", "x", "where", axis=1))
        wanted["where"] = x.argmin(1, keepdims=True)
    assert_close(both_ways(nodes, {"x": x, "axes": np.array([1])}, device), wanted)


@pytest.mark.parametrize("op", ["Mean", "L1", "L2", "Prod", "SumSquare", "LogSum"])
def test_reductions_of_integers_as_in_onnx_runtime(op):
    check(*single(f"Reduce{op}", {"a": random_array((4, 3), "int32") + 1}, {"b": [1]}))


@pairs(["int32", "uint32", "int64", "float64"])
def test_products(dtype, device):
    a, b = (random_array(shape, dtype) for shape in ((2, 13, 37), (37, 21)))
    for constants in ({}, {"b": b}):
        inputs = {"a": a} | ({} if constants else {"b": b})
        model = abut.load(single("MatMul", inputs, constants)[0], device=device)
        assert_close(model.run(inputs), {"y": a @ b}, 1e-13)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        (
            "Conv",
            [(2, 6, 7, 8), (4, 3, 3, 2)],
            {"group": 2, "pads": [1, 0, 2, 1], "strides": [2, 1]},
        ),
        ("Conv", [(1, 5, 9), (5, 1, 3)], {"group": 5, "pads": [1, 1]}),
        ("ConvTranspose", [(1, 3, 4, 4), (3, 2, 3, 3)], {"strides": [2, 2], "pads": [2, 1, 0, 1]}),
        ("AveragePool", [(1, 3, 7, 8)], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("AveragePool", [(1, 3, 7)], {"kernel_shape": [3], "pads": [1, 1], "count_include_pad": 1}),
        ("MaxPool", [(1, 3, 7, 8)], {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": 1}),
        ("LayerNormalization", [(3, 20), (20,)], {}),
        ("Softmax", [(3, 20)], {}),
        ("GridSample", [(1, 3, 7, 8), (1, 4, 5, 2)], {}),
    ],
)
def test_float64_agrees_with_float32(op, shapes, attributes, device):
    narrow, inputs = single(op, dict(zip("ab", shapes, strict=False)), **attributes)
    wide = {name: x.astype(np.float64) for name, x in inputs.items()}
    result = abut.load(single(op, wide, **attributes)[0], device=device).run(wide)["y"]
    assert result.dtype == np.float64
    assert_close({"y": result.astype(np.float32)}, abut.load(narrow).run(inputs))


FUNCTIONS = {
    **{
        op: getattr(np, op.lower())
        for op in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Expm1", "Log1p")
    },
    **{op: getattr(np, op.lower()) for op in ("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")},
    "Exp": np.exp,
    "Erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions(op, dtype, device):
    sizes = np.concatenate([np.geomspace(1e-8, 1e37, 3000), np.linspace(0, 9000, 3000), [1]])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    got = abut.load(single(op, {"a": x}, opset=29)[0], device=device)(x)
    if op == "Tan":  # near a pole, the last bit of the angle shows
        got, want = np.where(abs(want) > 10, 0, [got, want])
    tolerance = 3e-6 if dtype == "float32" else 1e-14
    flushed = np.finfo(dtype).tiny * (device == "vulkan")
    is_periodic = op in ("Sin", "Cos", "Tan")
    np.testing.assert_allclose(got, want, tolerance, tolerance / 20 * is_periodic + flushed)


def test_logic_and_selection_fuse_into_one_step(device):
    nodes = [
        node("Greater", "x y", "above"),
        node("IsNaN", "x", "odd"),
        node("Not", "flag", "other"),
        node("Xor", "above other", "either"),
        node("Or", "either odd", "chosen"),
        node("Cast", "chosen", "count", to=7),
        node("Where", "chosen n count", "z"),
    ]
    x = np.where(normal(5, 37) > 1, np.nan, normal(5, 37, seed=1))
    inputs = {"x": x, "y": normal(37), "flag": normal(5, 1) > 0, "n": np.arange(37)}
    assert len(check_nodes(nodes, inputs, "z", None, device).steps) == 1


@pytest.mark.parametrize("producer", ["Conv", "MaxPool", "MatMul"])
def test_an_epilogue_may_change_the_type(producer, device):
    shape = {"Conv": (24, 16, 3, 3), "MatMul": (12, 19)}.get(producer)
    options = {} if shape else {"kernel_shape": [2, 2]}
    nodes = [
        node("MaxPool", "x", "laid", kernel_shape=[1, 1]),
        node(producer, "laid w" if shape else "laid", "made", **options),
        node("Greater", "made half", "above"),
        node("And", "above flags", "y"),
    ]
    # Whole numbers keep every sum far from the threshold.
    constants = {"w": normal(*shape or (1,)).round(), "half": np.float32(0.5)}
    inputs = {
        "x": normal(2, 16, 12, 12).round(),
        "flags": np.array([True, False]).reshape(2, 1, 1, 1),
    }
    assert "y" not in check_nodes(nodes, inputs, "y", constants, device).steps


def test_strings_are_moved_and_compared():
    nodes = [
        node("Concat", "x x", "twice", axis=0),
        node("Gather", "twice rows", "taken"),
        node("Equal", "taken word", "same"),
        node("Where", "same other taken", "y"),
        node("Shape", "y", "shape"),
    ]
    constants = {"rows": [3, 0], "word": np.array("é", object), "other": np.array("", object)}
    x = np.array([["a", "é"], ["é", "long one"]], object)
    model = abut.load(model_of(nodes, {"x": x}, "y shape", constants), fallback=False)
    for given in (x, x.astype(str)):
        y, shape = model(given)
        assert (y.tolist(), shape.tolist()) == ([["", "long one"], ["a", ""]], [2, 2])
