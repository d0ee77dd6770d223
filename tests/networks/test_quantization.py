"""Quantized models: exact on every device and processor, in bytes, and with few steps."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import single
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, check, copied, expected, normal, parsed, poison, weights
from quantized_cases import (
    CASES,
    NETWORKS,
    PADDED,
    S8,
    U8,
    block_product,
    integer_convolution,
    network,
    qdq_model,
    stored,
)
from support import against_guard_page, guard_bytes
from test_kernels import plan_of, run_against_guard_pages
from test_open_sizes import plans  # noqa: F401

import abut
from abut.backends.cpu import llvm, processor
from abut.backends.cpu.extensions import render
from abut.backends.cpu.program import CpuProgram
from abut.compute.lowering import lower, new_context
from abut.compute.packing import PackedWeights
from abut.ir.target import Target
from abut.lang import trace


def assert_right(model, actual, wanted):
    """Only products in blocks add up floats."""
    if model.graph.node[-1].op_type in ("MatMul", "MatMulNBits"):
        assert_close({"y": actual}, {"y": wanted})
    else:
        np.testing.assert_array_equal(actual, wanted, strict=True)


def check_case(model, inputs, wanted, device="cpu"):
    loaded = abut.load(model, device=device, fallback=False)
    assert_right(model, loaded.run(inputs)["y"], wanted)
    poison(loaded)
    with guard_bytes(wanted.shape, wanted.dtype) as out:
        loaded.run(inputs, out)
    assert_right(model, out, wanted)


@pytest.mark.parametrize("name", CASES)
def test_equals_the_definition(name, device):
    check_case(*CASES[name], device)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", CASES)
def test_stays_inside_every_buffer(name, side):
    model, inputs, wanted = CASES[name]
    result = run_against_guard_pages(model, inputs, side)
    assert_right(model, result.view(wanted.dtype).reshape(wanted.shape), wanted)


@pytest.mark.parametrize("name", CASES)
def test_stays_inside_its_scratch(name, monkeypatch):
    def guarded(count):
        return against_guard_page(np.full(count, 0xFF, U8), "end")

    monkeypatch.setattr("abut.backends.cpu.program.aligned_bytes", guarded)
    monkeypatch.setattr("abut.backends.cpu.program._SCRATCH_GAP", 0)
    monkeypatch.setattr("abut.backends.cpu.backend.CpuBackend.prepare", prepare_with_new_scratch)
    model, inputs, wanted = CASES[name]
    assert_right(model, abut.load(model, threads=1).run(inputs)["y"], wanted)


def prepare_with_new_scratch(backend, steps, places):
    return CpuProgram(list(steps), places, 1, [])


@settings(max_examples=40)
@given(st.data())
def test_any_window(data):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    window, dilations, group = pair(1, 4), pair(1, 2), data.draw(st.integers(1, 2))
    sides = [size * step + extra for size, step, extra in zip(window, dilations, pair(0, 40))]  # noqa: B905
    channels, outputs = (data.draw(st.sampled_from([2, 16, 52, 66])) for _ in range(2))
    options = {"strides": pair(1, 3), "dilations": dilations, "pads": pair(0, 3) + pair(0, 3)}
    shape = (data.draw(st.integers(1, 2)), group * channels, *sides)
    check_case(*integer_convolution(shape, group * outputs, window, group=group, **options))


# Each keeps the shape of its inputs {0} and {1}. {n} tells its own values from the others'.
LAYERS = [
    "v{n}:{s} = Conv({0}, point, bias)",
    f"t{{n}} = Conv<{PADDED}>({{0}}, same); v{{n}}:{{s}} = Relu(t{{n}})",
    f"v{{n}}:{{s}} = Conv<{PADDED}, group = 20>({{0}}, each)",
    f"v{{n}}:{{s}} = MaxPool<kernel_shape = [3, 3], {PADDED}>({{0}})",
    "v{n}:{s} = AveragePool<kernel_shape = [2, 2], pads = [0, 1, 1, 0]>({0})",
    "v{n}:{s} = Add({0}, {1})",
    "v{n}:{s} = Sub({0}, {1})",
    "v{n}:{s} = Mul({0}, {1})",
    "t{n} = Add({0}, {1}); u{n} = Add(t{n}, {0}); v{n}:{s} = Clip(u{n}, low, high)",
    "v{n}:{s} = LeakyRelu<alpha = 0.25>({0})",
    "t{n}:{s} = GlobalMaxPool({0}); v{n}:3 = Add({1}, t{n})",
    "t{n}:{s} = Concat<axis = 1>({0}, {1}); v{n}:3 = Conv(t{n}, half)",
    "t{n} = Concat<axis = 1>({0}, {1}); u{n} = Mul(t{n}, g40); w{n}:{s} = Relu(u{n}); "
    "v{n}:3 = Conv(w{n}, half)",
    "t{n}:{s} = Concat<axis = 1>({0}, {1}); u{n}, v{n} = Split<axis = 1, num_outputs = 2>(t{n})",
]


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(seed):
    pick, names, lines = random.Random(seed), ["a"], []
    for number in range(pick.randint(2, 8)):
        reads, step = (names[-1], pick.choice(names)), pick.choice(["3", "3b", "4", "4b", "5"])
        lines.append(pick.choice(LAYERS).format(*pick.sample(reads, 2), n=number, s=step))
        names.append(f"v{number}")
    lines.append(f"y = Add({names[-1]}, {pick.choice(names)})")
    model, inputs = network("; ".join(lines), pick.choice([U8, S8])), {"x": normal(2, 3, 9, 11)}
    check_case(model, inputs, expected(model, inputs)["y"])


def test_a_branch_multiplies_by_weights_from_outside():
    text = """i:5 = Identity(x); y = If(c) <
        then_branch = yes () => (float[1, 6, 4, 5] p) {
            q = DequantizeLinear(i_stored, s5, z5) p = Conv(q, w) },
        else_branch = no () => (float[1, 6, 4, 5] n) { m = Neg(i) n = Conv(m, w) } >"""
    model = qdq_model("float[1, 3, 4, 5] x, bool c", text, w=(0, 6, 3, 1, 1))
    for choice in (True, False):
        report = check(model, {"x": normal(1, 3, 4, 5), "c": np.array(choice)})
    assert report.notes == ["1 of the products with quantized weights run in 32 bits"]


def test_a_product_writes_its_heads_into_a_join(device):
    text = """(uint8[2, 5, 24] x, int32[2, 3, 4, 16] past) => (y, q) {
        p = MatMulInteger(x, w, zero, zeros) q, k = Split<axis = 2, num_outputs = 2>(p)
        r = Reshape(k, heads) t = Transpose<perm = [0, 2, 1, 3]>(r)
        y = Concat<axis = 2>(past, t) }"""
    w, zeros, x = stored(U8, 24, 96), stored(U8, 96), stored(U8, 2, 5, 24)
    model = abut.load(
        parsed(text, w=w, zero=U8(9), zeros=zeros, heads=[2, 5, 3, 16]), device=device
    )
    inputs = {"x": x, "past": np.ones((2, 3, 4, 16), np.int32)}
    q, k = np.split((x.astype(np.int32) - 9) @ (w.astype(np.int32) - zeros), 2, 2)
    y = np.concatenate([inputs["past"], k.reshape(2, 5, 3, 16).swapaxes(1, 2)], 2)
    assert_close(model.run(inputs), {"y": y, "q": q})
    assert model.explain(inputs).joins[-1].copied_bytes == inputs["past"].nbytes


def test_layers_that_are_left_in_floats(device):
    text = f"i:5 = Identity(x); a:4 = Conv<{PADDED}>(i, w); y = Conv<{PADDED}>(a, v)"
    model = qdq_model("float[1, 3, 24, 24] x", text, w=(0, 32, 3, 3, 3), v=weights(32, 32, 3, 3))
    check(model, {"x": normal(1, 3, 24, 24)}, device)


STEP, WEIGHTS = np.float32(0.05), {"b": stored(S8, 24, 10) // 2, "c": np.abs(normal(10))}
PAIR = {"b": STEP, "c": U8(99)}
MICROSOFT = {
    "DynamicQuantizeMatMul": ({"a": (2, 3, 24)}, WEIGHTS | {"e": normal(10)}, {}),
    "MatMulIntegerToFloat": (
        {"a": stored(U8, 3, 24)},
        {"b": WEIGHTS["b"], "c": STEP, "d": WEIGHTS["c"], "e": U8(7), "g": normal(10)},
        {},
    ),
    "QLinearWhere": (
        {"a": normal(4, 9) > 0, "b": stored(U8, 4, 9), "e": stored(U8, 9)},
        {"c": STEP, "d": U8(9), "f": STEP / 3, "g": U8(99), "h": STEP * 0.7, "i": U8(60)},
        {},
    ),
    "QLinearSoftmax": (
        {"a": stored(U8, 2, 3, 4)},
        PAIR | {"d": np.float32(1 / 256), "e": U8(0)},
        {"axis": 1},
    ),
    "DynamicQuantizeLSTM": (
        {"a": (5, 2, 6)},
        {"b": stored(S8, 2, 6, 16) // 2, "c": stored(S8, 2, 4, 16) // 2, "d": normal(2, 32)}
        | dict.fromkeys("ik", np.abs(normal(2, 16)) / 200)
        | dict.fromkeys("jl", np.zeros((2, 16), S8)),
        {"hidden_size": 4, "direction": "bidirectional"},
    ),
}


@pytest.mark.parametrize("op", MICROSOFT)
def test_operators_of_onnx_runtime(op, device):
    inputs, constants, attributes = MICROSOFT[op]
    model, inputs = single(op, inputs, constants, domain="com.microsoft", **attributes)
    if op == "QLinearSoftmax":  # whose attribute has the name of one of the helper's arguments
        model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 11))
    actual, wanted = abut.load(model, device=device).run(inputs), expected(model, inputs)
    if wanted["y"].dtype == U8:  # ONNX Runtime has approximations of its own for these
        assert np.abs(actual["y"].astype(int) - wanted["y"]).max() <= 1
    else:  # and it also rounds the LSTM's inputs and states
        assert_close(actual, wanted, 1e-2 if "LSTM" in op else 2e-5)


SAMPLE = (
    *("pointwise", "3x3", "extremes", "first layer", "signed, with zeros", "depthwise"),
    *("requantized", "requantized, signed", "table", "dense block", "pools", "4 bits, rounded"),
)


@pytest.mark.parametrize("limit", ["avx512vnni", "avxvnni", "avx2", "sse"])
def test_older_processors(limit):
    if {"sse": "sse2"}.get(limit, limit) not in processor.host_processor().features:
        pytest.skip(f"this processor cannot run {limit} code")
    program = f"import test_quantization as t\nfor name in {SAMPLE}: t.check_case(*t.CASES[name])"
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), *sys.path])
    environment = os.environ | {"ABUT_CPU_LIMIT": limit, "PYTHONPATH": paths}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "neon,dotprod", "sdot"),
        ("aarch64-unknown-linux-gnu", "neon", "mul <8 x i32>"),
        ("x86_64-unknown-linux-gnu", "avx512bw,avx512vl,avx512vnni,amx-int8", "tdpbusd"),
    ],
)
def test_compiles_for_other_processors(triple, features, instruction):
    other = processor.Processor.with_features(triple, "generic", features)
    target = Target("cpu", other.vector_bytes, 4, other.registers, 1 << 20, 8 << 20, other.features)
    for name in ("3x3", "join of a shared part"):
        steps = lower(new_context(target, PackedWeights()), plan_of(CASES[name][0]).operations)
        sources = [render(trace(step.kernel), other) for step in steps]
        assert any(instruction in source for source in sources)
        assert all(llvm.object_code(source, other)[:4] == b"\x7fELF" for source in sources)


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "residual": 2,
        "two branches": 3,
        "clipped": 2,
        "table": 2,
        "join of scales": 4,
        "dense block": 5,
        "pools": 3,
    }.items(),
)
def test_each_layer_is_one_step_and_stores_bytes(name, count):
    model, inputs, _ = CASES[name]
    *inner, _ = layers = [x for x in plan_of(model).operations if x.label and x.sources()]
    assert len(layers) == count
    assert {work.target.dtype for work in inner} == {np.dtype(U8)}
    assert not any(copied(abut.load(model).explain(inputs)).values())


def test_a_part_that_is_needed_in_two_scales_is_reported_as_copied():
    model, inputs, _ = CASES["join of a shared part"]
    (join,) = abut.load(model).explain(inputs).joins
    assert (join.copied_bytes, join.bytes) == (2 * 20 * 9 * 11, 2 * 40 * 9 * 11)
    assert "another scale" in join.reason


@pytest.mark.parametrize("name", ["residual", "clipped", "dense block", "pools", "upsampling"])
def test_changing_shapes(name, device, plans):  # noqa: F811
    model = network(NETWORKS[name], shape="N, 3, H, W")
    loaded, sizes = (
        abut.load(model, device=device),
        np.random.default_rng(0).integers(2, 40, (14, 3)),
    )
    for count, height, width in sizes:
        inputs = {"x": normal(1 + count % 3, 3, height, width)}
        np.testing.assert_array_equal(loaded.run(inputs)["y"], expected(model, inputs)["y"])
    assert loaded(np.zeros((0, 3, 8, 8), np.float32)).shape[0] == 0
    assert 0 < len(plans) <= len(sizes) / 2


@pytest.mark.parametrize("level", [0, 4])
def test_changing_rows(level, device):
    model, inputs, wanted = block_product((70, 100), 40, level=level)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    loaded = abut.load(model, device=device)
    for rows in (3, 1, 17, 70, 2, 49, 1, 0):
        assert_close(loaded.run({"a": inputs["a"][:rows]}), {"y": wanted[:rows]})


def test_weights_stay_narrow():
    for name, most in (
        ("4 bits", 70 * 96 * 5 // 8),
        ("blocks of int4", 128 * 37 * 5 // 8),
        ("matrix", 100 * 83),
    ):
        (step,) = [x for x in plan_of(CASES[name][0]).steps if "weights" in x.arguments]
        held = [
            step.arguments[key].nbytes for key in ("weights", "scales") if key in step.arguments
        ]
        assert most <= sum(held) < 1.6 * most


def test_blocks_of_float16_models(device):
    model, inputs, wanted = block_product((3, 64), 20)
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for tensor in model.graph.initializer[1:]:
        half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    result = abut.load(model, device=device)(inputs["a"].astype(np.float16))
    assert_close({"y": result}, {"y": wanted.astype(np.float16)}, 2e-3)


def test_nan_reaches_the_result_of_a_rounded_product():
    model, inputs, wanted = CASES["4 bits, rounded"]
    x = inputs["a"].copy()
    x[3, 40] = np.nan
    result = abut.load(model)(x)
    assert np.isnan(result[3]).all()
    assert_close({"y": np.delete(result, 3, 0)}, {"y": np.delete(wanted, 3, 0)})


@pytest.mark.parametrize("dtype", [U8, S8, np.uint16, np.int16])
def test_quantizing_rounds_and_saturates(dtype, device):
    edges = [0, -0.0, 1e-40, 3e38, -3e38, np.inf, -np.inf, 2**22, -(2**22), -2e7, 2**31, -(2**31)]
    x = np.float32([*edges, *np.arange(-300, 300) / 4, *normal(99) * 30_000])
    model, inputs = single("QuantizeLinear", {"a": x}, {"b": np.float32(0.5), "c": dtype(3)})
    limits = np.iinfo(dtype)
    wanted = (np.rint(x.astype(float) * 2) + 3).clip(limits.min, limits.max).astype(dtype)
    check_case(model, inputs, wanted, device)


def test_wider_activations_are_computed_in_floats_and_say_so(device):
    text, shape = "i:5 = Identity(x); y:4 = Conv(i, w)", (1, 3, 4, 5)
    model = qdq_model(f"float{list(shape)} x", text, np.int16, w=(0, 6, 3, 1, 1))
    report = check(model, {"x": normal(*shape)}, device)
    assert report.notes == ["1 of the products with quantized weights run in 32 bits"]


def test_norms_that_do_not_fit_each_other_are_refused():
    with pytest.raises(abut.ModelError, match="do not broadcast"):
        abut.load(network("j:3 = Concat<axis = 1>(a, a); m = Mul(j, g40); y:3 = Add(m, b60)"))


def test_every_form_of_a_network_has_no_note():
    for name in NETWORKS:
        assert not abut.load(CASES[name][0]).explain(CASES[name][1]).notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"K": 200}, "the weight has 3360 of uint8; expected 70 by 112"),
        ({"bits": 3}, "of 3 bits"),
        ({"block_size": 24}, "in blocks of 24"),
        ({"K": 90}, r"shapes \(2, 7, 96\) and \(90, 70\) cannot be multiplied"),
    ],
)
def test_bad_blocks_are_refused(change, message):
    model, *_ = block_product((2, 7, 96), 70)
    for attribute in model.graph.node[0].attribute:
        attribute.i = change.get(attribute.name, attribute.i)
    with pytest.raises(abut.ModelError, match=message):
        abut.load(model)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("ConvInteger", [(1, 5, 4, 4), (8, 6, 1, 1), (), ()], "the input has 5 channels"),
        ("ConvInteger", [(1, 6, 4, 4), (8, 6, 1, 1), (), (7,)], r"zero point has shape \(7,\)"),
        ("MatMulInteger", [(3, 5), (6, 4), (), ()], "cannot be multiplied|Incompatible"),
    ],
)
def test_bad_shapes_are_refused(op, shapes, message):
    x, *others = (stored(U8, *shape, 1).reshape(shape) for shape in shapes)
    with pytest.raises((abut.ModelError, abut.ShapeError), match=message):
        abut.load(single(op, {"a": x}, dict(zip("bcd", others, strict=True)))[0])
