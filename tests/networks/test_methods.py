"""The CPU's methods for particular layers: sparse tiles, paired channels, images and siblings."""

from unittest import mock

import numpy as np
import pytest
from cases import CASES, after_relu, siblings
from onnx import numpy_helper
from oracle import assert_close, check, expected, model_of, node, normal, weights
from support import against_guard_page
from test_kernels import plan_of

import abut
from abut.backends.cpu.backend import CpuBackend
from abut.compute.costs import cpu as costs
from abut.compute.lowering import lower, new_context
from abut.compute.packing import PackedWeights
from abut.compute.winograd.lowering import possible_variants
from abut.ir.operations import Convolution
from abut.ir.target import Target

X86 = Target("cpu", 64, 2, 32, 1 << 20, 32 << 20, frozenset({"avx2"}), first_cache=48 << 10)
SPARSE = [name for name in CASES if name.startswith("sparse")]
needs_masks = pytest.mark.skipif("avx2" not in CpuBackend().target.features, reason="needs AVX2")


def kernels_of(model):
    steps = lower(new_context(X86, PackedWeights()), plan_of(model).operations)
    return {step.kernel.name: step.kernel for step in steps}


def run_with(model, inputs, is_sparse, **options):
    """With the sparse kernel or the dense one, and never with Winograd."""
    with (
        mock.patch.object(costs, "SPARSE_COST", 0 if is_sparse else np.inf),
        mock.patch("abut.compute.product.direct.best_cut", return_value=(1e9, None)),
        mock.patch("abut.compute.product.lowering.choose_variant", return_value=None),
    ):
        loaded = abut.load(model, **options)
        (result,) = loaded.run(inputs).values()
        return result, "convolve_sparse" in {
            step.kernel for step in loaded.profile(inputs, 1).steps
        }


@pytest.mark.parametrize("name", SPARSE)
def test_the_cases_reach_the_sparse_kernel(name):
    assert "convolve_sparse" in kernels_of(CASES[name][0])


@pytest.mark.parametrize("name", ["long rows", "dilated", "channels last"])
def test_the_cases_reach_the_image_kernel(name):
    assert "convolve_image" in kernels_of(CASES[f"first layer, {name}"][0])


@pytest.mark.parametrize("name", ["3x3, small and deep", "sparse, small map"])
def test_weights_that_each_run_transforms(name):
    def transforming(context, work):
        return [one for one in possible_variants(work) if one.transforms_weights][-1]

    with mock.patch("abut.compute.product.lowering.choose_variant", transforming):
        assert check(*CASES[name], "cpu").products[0].method == "Winograd"


def test_the_cases_reach_paired_channels():
    for name in ("few outputs", "few outputs, grouped"):
        assert kernels_of(CASES[name][0])["convolve"].structure[0].paired
    assert kernels_of(CASES["3x3, few outputs"][0])["winograd"].structure[1].paired


@needs_masks
@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize("shift", [-100, 0, 100], ids=["all zeros", "some", "none"])
def test_skipping_zeros_changes_no_bit(name, shift):
    model, inputs = CASES[name]
    inputs = {"x": inputs["x"] + np.float32(shift)}
    wanted, is_sparse = run_with(model, inputs, False)
    assert not is_sparse
    for threads in (1, 2, 5):
        result, is_sparse = run_with(model, inputs, True, threads=threads)
        assert is_sparse
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("name", [*SPARSE, "few outputs", "first layer, long rows", "siblings"])
def test_nan_and_infinity_reach_their_own_outputs(name):
    model, inputs = CASES[name]
    x = inputs["x"].copy()
    x[0, -1, 0, 0], x[0, 0, -1, -1], x[0, 1, 2, 0] = np.nan, np.inf, -np.inf
    # ONNX Runtime's maximum drops a NaN, and it makes the least float of minus infinity.
    plain = type(model)()
    plain.CopyFrom(model)
    for one in plain.graph.node:
        if one.op_type == "MaxPool":
            one.op_type = "Identity"
            del one.attribute[:]
    (wanted,) = expected(plain, {"x": x}).values()
    assert np.isnan(wanted).any() and np.isfinite(wanted).any()
    np.testing.assert_allclose(abut.load(model)(x), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_zero_times_a_weight_that_is_not_finite_is_nan(bad):
    model, inputs = after_relu((1, 64, 15, 15), 128, (1, 1))
    filters = weights(128, 64, 1, 1)
    filters[-1, -1] = bad
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(filters, "w"))
    result, is_sparse = run_with(model, {"x": -abs(inputs["x"])}, True)
    assert not is_sparse
    assert np.isnan(result[:, -1]).all() and np.isfinite(result[:, :-1]).all()


@pytest.mark.parametrize(
    ("steps", "is_sparse"),
    [
        ([("Relu", "")], True),
        ([("Clip", "zero six")], True),
        ([("Clip", "- six")], False),
        ([("Relu", ""), ("Mul", "x")], True),
        ([("Relu", ""), ("Add", "x")], False),
        ([("Relu", ""), ("Concat", "t1")], True),
        ([("Relu", ""), ("MaxPool", "")], False),
        ([("LeakyRelu", "")], False),
        ([("HardSwish", "")], False),
    ],
)
def test_which_inputs_count_as_sparse(steps, is_sparse):
    options = {"Concat": {"axis": 2}, "MaxPool": {"kernel_shape": [2, 2]}}
    nodes = [
        node("Conv", "x w", "t0"),
        *(
            node(op, f"t{n} {rest}", f"t{n + 1}", **options.get(op, {}))
            for n, (op, rest) in enumerate(steps)
        ),
        node("Conv", f"t{len(steps)} w", "y"),
    ]
    constants = {"w": weights(16, 16, 1, 1), "zero": np.float32(0), "six": np.float32(6)}
    operations = plan_of(model_of(nodes, {"x": normal(1, 16, 4, 4)}, "y", constants)).operations
    assert [x.is_sparse for x in operations if isinstance(x, Convolution)] == [False, is_sparse]


@pytest.mark.parametrize(
    "name",
    [
        "sparse",
        "sparse, strided",
        "sparse with prologue",
        "few outputs",
        "first layer, long rows",
        "first layer, channels last",
        "siblings",
    ],
)
def test_open_sizes(name):
    original, inputs = CASES[name]
    model = type(original)()
    model.CopyFrom(original)
    axes = (0, 1, 2) if "channels last" in name else (0, 2, 3)
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    loaded, shape = abut.load(model), np.array(inputs["x"].shape)
    for sizes in [
        (1, 9, 60),
        (2, 11, 71),
        (3, 14, 53),
        (1, 3, 3),
        (2, 5, 450),
        (1, 23, 4),
        (1, 7, 30),
    ]:
        shape[list(axes)] = sizes
        wanted = expected(model, given := {"x": against_guard_page(normal(*shape), "end")})
        out = {name: against_guard_page(x * np.nan, "end") for name, x in wanted.items()}
        assert_close(loaded.run(given, out), wanted)


def test_siblings_become_one_step(device):
    report, names = check(*CASES["siblings"], device), ("c0", "c1", "c2", "c3")
    assert [name for name in names if name in report.steps] == ["c0", "c2"]
    assert not report.joins and set(names) <= report.placement.keys()


def test_siblings_that_differ_stay_apart():
    model, inputs = siblings((1, 16, 6, 6), (16, 16, 16, 16), (3, 3), pads=[1] * 4)
    nodes = {one.name: one for one in model.graph.node}
    nodes["r1"].op_type = "Sigmoid"
    nodes["c2"].attribute[0].ints[:] = [2, 0, 0, 2]
    model.graph.output.add(name="r3")
    assert {"c0", "c1", "c2", "c3"} <= set(check(model, inputs).steps)
