"""Products in 16 bits, matrix units, and tensors that are stored in 16 bits between layers."""

import dataclasses
import pickle
import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from cases import CASES
from onnx import numpy_helper
from oracle import assert_close, check, expected, model_of, node, normal, parsed, weights
from test_kernels import plan_of, run_against_guard_pages

import abut
from abut import lang
from abut.backends import registry
from abut.backends.cpu import llvm, processor
from abut.backends.cpu.backend import CpuBackend
from abut.backends.cpu.extensions import render
from abut.backends.gpu.program import recent_trace
from abut.compute.attention import fragment_kernel
from abut.compute.halves import BFLOAT16, multiplies_halves, stores_halves
from abut.compute.lowering import lower, new_context
from abut.compute.packing import PackedWeights
from abut.compute.product import gpu_lowering
from abut.compute.product.fragment_kernel import FragmentTile
from abut.compute.product.fragment_tiles import fragment_tiles
from abut.compute.winograd import gpu_lowering as winograd
from abut.ir.target import Target

TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
TOLERANCES = {"bfloat16": 1.5e-2, "float16": 2e-3, "float32": 2e-5}
PRODUCTS = [
    name
    for name, (model, _) in CASES.items()
    if any(one.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") for one in model.graph.node)
]
# Enough to reach each form of the GPU's kernels, which are slow to compile.
SAMPLE = [
    "first layer",
    "pointwise with prologue",
    "residual",
    "3x3 with prologue",
    "grouped",
    "gemm",
]

IMAGE = "(float[N, 3, H, W] x) => (float[] y)"
NETWORKS = {
    "dense block": parsed(
        IMAGE
        + """{
        a = Conv<pads = [1, 1, 1, 1]>(x, w0) b = Relu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
        d = Mul(c, s0) e = Relu(d) f = Conv<pads = [1, 1, 1, 1]>(e, w1)
        g = Concat<axis = 1>(c, f) h = Mul(g, s1) i = Relu(h) j = Conv(i, w2)
        k = AveragePool<kernel_shape = [2, 2]>(j) y = Conv(k, w3) }""",
        w0=weights(32, 3, 3, 3),
        w1=weights(24, 32, 3, 3),
        w2=weights(40, 56, 1, 1),
        w3=weights(7, 40, 1, 1),
        s0=normal(32, 1, 1),
        s1=normal(56, 1, 1),
    ),
    "inverted residual": parsed(
        IMAGE
        + """{
        a = Conv<strides = [2, 2]>(x, w0) b = Conv(a, w1) c = HardSwish(b)
        d = Conv<group = 48, pads = [1, 1, 1, 1]>(c, w2) e = GlobalAveragePool(d)
        f = Conv(e, w3) g = Sigmoid(f) h = Mul(d, g) i = Conv(h, w4) j = Add(i, a)
        y = Conv<group = 2, dilations = [2, 1]>(j, w5) }""",
        w0=weights(16, 3, 3, 3),
        w1=weights(48, 16, 1, 1),
        w2=weights(48, 1, 3, 3),
        w3=weights(48, 48, 1, 1),
        w4=weights(16, 48, 1, 1),
        w5=weights(10, 8, 3, 3),
    ),
    "pyramid": parsed(
        IMAGE
        + """{
        a = Conv<pads = [1, 1, 1, 1]>(x, w0) b = Conv<strides = [2, 2]>(a, w1)
        c = Resize<mode = "linear">(b, , twice) d = ConvTranspose<strides = [2, 2]>(b, w1t)
        e = Concat<axis = 1>(c, a, d, a) f = Conv(e, w2) y = Conv<pads = [1, 1, 1, 1]>(f, w3) }""",
        w0=weights(16, 3, 3, 3),
        w1=weights(24, 16, 2, 2),
        w1t=weights(24, 8, 2, 2),
        w2=weights(19, 64, 1, 1),
        w3=weights(5, 19, 3, 3),
        twice=np.array([1, 1, 2, 2], "f"),
    ),
    "transformer": parsed(
        IMAGE
        + """{
        a = Conv<strides = [2, 2]>(x, w0) b = Reshape(a, flat) c = Transpose<perm = [0, 2, 1]>(b)
        d = LayerNormalization(c, gain) q = MatMul(d, w1) t = Transpose<perm = [0, 2, 1]>(q)
        v = MatMul(d, w2) s = MatMul(d, t) r = Mul(s, scale) p = Softmax(r) o = MatMul(p, v)
        e = MatMul(o, w1) f = Add(e, c) g = LayerNormalization(f, gain) h = MatMul(g, w2)
        i = Gelu(h) j = MatMul(i, w1) y = Add(j, f) }""",
        w0=weights(64, 3, 2, 2),
        w1=weights(64, 64),
        w2=weights(64, 64, seed=1),
        gain=normal(64),
        flat=np.array([0, 64, -1]),
        scale=np.float32(0.125),
    ),
}


def rounded(array, precision):
    return array.astype(TYPES[precision]).astype(np.float32) if array.dtype == np.float32 else array


def representable(name, precision):
    """The case with operands that lose nothing, and the tolerance that is then left."""
    model, inputs = CASES[name]
    if precision == "float32":
        return model, inputs, TOLERANCES[precision]
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        values = rounded(numpy_helper.to_array(tensor), precision)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    tolerance = TOLERANCES["float32" if len(model.graph.node) == 1 else precision]
    return model, {key: rounded(x, precision) for key, x in inputs.items()}, tolerance


def target_of(device):
    if device == "cpu":
        return CpuBackend().target
    return registry.open_gpu(registry.choose(device)[0].name).target


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_sums_keep_the_digits_of_float32(name, precision, device):
    if name not in SAMPLE and not multiplies_halves(target_of(device), np.dtype(precision)):
        pytest.skip("the device multiplies in float32, and a few cases show that")
    model, inputs, tolerance = representable(name, precision)
    check(model, inputs, device, tolerance, precision=precision)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_stays_inside_every_buffer(name, side):
    model, inputs, tolerance = representable(name, "bfloat16")
    result = run_against_guard_pages(model, inputs, side, precision="bfloat16")
    ((output, want),) = expected(model, inputs).items()
    assert_close({output: result.view(want.dtype).reshape(want.shape)}, {output: want}, tolerance)


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("name", NETWORKS)
def test_tensors_between_layers(name, precision, device):
    model = abut.load(NETWORKS[name], device=device, precision=precision)
    for shape in [(1, 3, 40, 36), (2, 3, 36, 44), (3, 3, 48, 40)]:
        inputs = {"x": normal(*shape)}
        assert_close(model.run(inputs), expected(NETWORKS[name], inputs), TOLERANCES[precision])
    report, wide = (x.explain(inputs) for x in (model, abut.load(NETWORKS[name], device=device)))
    assert not report.notes
    assert {product.result for product in wide.products} == {"float32"}
    if stores_halves(target_of(device), np.dtype(precision)):
        assert f"stored as {precision}" in str(report)
        assert report.live_bytes < wide.live_bytes
    if multiplies_halves(target_of(device), np.dtype(precision)):
        assert precision in {product.operands for product in report.products}


def test_a_join_is_reported_in_the_type_that_it_is_stored_in(device):
    model = abut.load(NETWORKS["dense block"], device=device, precision="bfloat16", elide=False)
    (join,) = model.explain({"x": (1, 3, 40, 36)}).joins
    assert join.copied_bytes == join.bytes


@pytest.mark.parametrize("precision", TYPES)
def test_positions_and_masks_keep_float32(precision, device):
    proto = parsed(
        """(float[300, 1] t, float[300, 64] mask) => (float[] y, float[] z) {
        a = MatMul(t, rates) b = Sin(a) y = MatMul(b, w)
        c = Add(y, mask) d = Softmax(c) z = MatMul(d, w) }""",
        rates=np.linspace(0.1, 1, 64, dtype="f")[None],
        w=weights(64, 64),
    )
    mask = np.zeros((300, 64), "f")
    mask[:, 40:] = mask[7] = np.finfo("f").min
    inputs = {"t": np.arange(1000, 1300, dtype="f")[:, None], "mask": mask}
    check(proto, inputs, device, TOLERANCES[precision], precision=precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("channels", [3, 7, 24])
def test_nan_and_infinity_reach_only_their_own_windows(channels, precision, device):
    x, nodes = normal(1, channels, 12, 13), [node("Conv", "x w", "y", pads=[1, 1, 1, 1])]
    x[0, 0, 3, 4], x[0, -1, 8, 12] = np.nan, np.inf
    proto = model_of(nodes, {"x": x}, "y", {"w": weights(20, channels, 3, 3)})
    got, want = abut.load(proto, device=device, precision=precision)(x), expected(proto, {"x": x})
    np.testing.assert_allclose(got, want["y"], atol=3 * TOLERANCES[precision])


def test_weights_beyond_float16_stay_wide(device):
    x, w = normal(40, 200) / 1000, weights(200, 150) * 1e7
    proto = model_of([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w})
    check(proto, {"x": x}, device, 2e-3, precision="float16")


def test_a_file_in_16_bits_uses_its_own_type():
    def loaded(first, second, **options):
        inputs = {"a": (first, (4, 32)), "b": (second, (4, 32))}
        constants = {"v": weights(32, 8).astype(first), "w": weights(32, 8).astype(second)}
        nodes = [node("MatMul", "a v", "y"), node("MatMul", "b w", "z")]
        return abut.load(model_of(nodes, inputs, "y z", constants), **options).precision

    assert [loaded(half, half) for half in TYPES.values()] == list(TYPES)
    assert loaded(np.float16, np.float32) == loaded(np.float32, np.float32) == "float32"
    assert loaded(np.float16, np.float16, precision="bfloat16") == "bfloat16"
    assert loaded(np.float16, np.float16, precision="float32") == "float32"


def test_pickles_with_its_precision():
    model = abut.load(NETWORKS["dense block"], precision="bfloat16")
    twin, x = pickle.loads(pickle.dumps(model)), normal(1, 3, 20, 20)
    assert twin.precision == "bfloat16"
    np.testing.assert_array_equal(twin(x), model(x))


@pytest.mark.parametrize("precision", ["half", "int8", 16])
def test_an_unknown_precision(precision):
    with pytest.raises(abut.ArgumentError, match=r"precision is .*'bfloat16', 'float16'"):
        abut.load(NETWORKS["pyramid"], precision=precision)


@pytest.mark.parametrize(
    ("features", "instruction"), [("sse4a", "dpbf16ps.512"), ("amx-bf16", "tdpbf16ps")]
)
def test_compiles_for_each_instruction(features, instruction):
    features = f"avx512bw,avx512vl,avx512bf16,{features}"
    cpu = processor.Processor.with_features("x86_64-unknown-linux-gnu", "generic", features)
    target = Target("cpu", 64, 2, 32, 1 << 20, 8 << 20, cpu.features)
    context = new_context(target, PackedWeights(), precision=BFLOAT16)
    steps = [step for name in SAMPLE for step in lower(context, plan_of(CASES[name][0]).operations)]
    sources = [render(lang.trace(step.kernel), cpu) for step in steps]
    assert any(instruction in source for source in sources)
    assert all(b"__trunc" not in llvm.object_code(source, cpu) for source in sources)


def exchanged(words):
    """Puts each thread's eight words in shared memory. Gives its number, and its warp's words."""
    k = words.recorder
    if not hasattr(k, "exchange"):
        k.exchange = lang.Pointer(k, "shared", lang.I32, (), 8 * k.group_size)
        k.first_block.insert(0, k.exchange)
    thread = k.record(lang.Expr, "thread", lang.INDEX)
    k.barrier()
    k.exchange.store(8 * thread, words)
    k.barrier()
    return thread, k.exchange + 8 * (thread & -32)


def emulated_neighbour(value, bits):
    thread, warp = exchanged(value.bitcast(lang.I32).splat(8))
    return warp.load(8 * (thread & 31 ^ bits), 4).shuffle([0]).bitcast(value.type)


def emulated_product(sums, left, right, operand):
    """Through shared memory, by the layout that `lang/fragments.py` gives."""
    thread, warp = exchanged(lang.joined([left, right, right]))
    k = sums.recorder

    def terms(words):
        if operand == lang.F32:
            return (words & -(1 << 13)).bitcast(lang.F32)
        return words.bitcast(operand).cast(lang.F32)

    for member in k.range(4):
        rows = warp.load(8 * ((thread & 28) + member), 4)
        columns = [warp.load(8 * (8 * (thread & 3) + 4 * n + member) + 4, 4) for n in range(2)]
        parts = [
            (terms(rows.shuffle([row, row + 2])) * terms(column.shuffle([0, 1]))).fold(
                lang.Expr.__add__
            )
            for row in range(2)
            for column in columns
        ]
        sums.value += lang.joined(parts)


@pytest.fixture(params=["cuda", "emulated"])
def matrix_units(request, require, monkeypatch):
    """A device that takes them wherever it can, and a function that sets their tile."""
    name = require("cuda" if request.param == "cuda" else "vulkan")
    backend = registry.open_gpu(registry.choose(name)[0].name)
    if name == "cuda" and "fragments" not in backend.target.features:
        pytest.skip("the card has no matrix units")
    if name != "cuda":
        # An emulated kernel and a real one have the same name, so neither may reuse a trace.
        recent_trace.cache_clear()
        request.addfinalizer(recent_trace.cache_clear)

        def started(k, original=lang.Builder.__init__):
            original(k)
            k.first_block = k.block

        monkeypatch.setattr(lang.Builder, "__init__", started)
        monkeypatch.setattr(lang.Fragment, "add_product", emulated_product)
        monkeypatch.setattr(fragment_kernel, "from_neighbour", emulated_neighbour)
    features = backend.target.features | {"fragments", "fast TF32"}
    monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, features=features))
    monkeypatch.setattr(winograd, "choose_patch", lambda *_: None)
    return name, lambda tile: monkeypatch.setattr(
        gpu_lowering, "choose_fragment_tile", lambda *_: tile
    )


@pytest.mark.parametrize(
    ("precision", "tile"),
    [("float16", FragmentTile(1, 1, 1, 1, 2, 2)), ("float32", FragmentTile(1, 1, 1, 2, 1, 1))],
)
@pytest.mark.parametrize("name", SAMPLE)
def test_matrix_units(name, precision, tile, matrix_units):
    (device, use), (model, inputs, tolerance) = matrix_units, representable(name, precision)
    use(tile)
    report = check(model, inputs, device, tolerance, precision=precision)
    assert {x.method for x in report.products} <= {"tensor cores", "three TF32 products"}


@pytest.mark.parametrize("precision", TOLERANCES)
def test_many_tiles_of_matrix_units(precision, matrix_units):
    device, use = matrix_units
    if device != "cuda":
        pytest.skip("large tiles take minutes to emulate")
    x, w = normal(1, 38, 11, 13), weights(134, 38, 3, 3)
    x, w = (x, w) if precision == "float32" else (rounded(x, precision), rounded(w, precision))
    proto = model_of([node("Conv", "x w", "y", pads=[1, 0, 2, 1])], {"x": x}, "y", {"w": w})
    for tile in random.Random(precision).sample(fragment_tiles(target_of(device)), 12):
        use(tile)
        check(proto, {"x": x}, device, 1e-6, precision=precision)


@pytest.mark.parametrize(("depth", "keys", "is_masked"), [(32, 45, True), (64, 7, False)])
def test_attention_on_matrix_units(depth, keys, is_masked, matrix_units):
    shapes = {"q": (2, 2, 70, depth), "k": (2, 2, keys, depth), "v": (2, 2, keys, 32)}
    inputs = {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    inputs |= {"mask": normal(2, 1, 70, keys) > -0.5} if is_masked else {}
    proto = model_of([node("Attention", " ".join(inputs), "y")], inputs, "y", opset=23)
    report = check(proto, inputs, matrix_units[0], TOLERANCES["float16"], precision="float16")
    assert [product.method for product in report.products] == ["attention on tensor cores"]


def test_three_products_are_as_exact_as_float32_over_a_long_sum(matrix_units):
    device, use = matrix_units
    use(FragmentTile(1, 1, 1, 1, 1, 1))
    x, w = np.abs(normal(8, 4096)), np.abs(weights(4096, 32))
    got = abut.load(model_of([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w}), device=device)
    assert_close({"y": got(x)}, {"y": (x.astype("f8") @ w).astype("f")}, 5e-7)
