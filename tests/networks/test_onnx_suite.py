"""ONNX's own node tests, and its light models."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import single
from onnx.backend.test.case.node import collect_testcases
from oracle import assert_close, check, expected, normal

import abut
import abut.onnx_backend

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
# What abut refuses. The function for the first needs sizes, which an importer does not know.
REFUSED = {"CausalConvWithState", "DequantizePacked", "ImageDecoder", "Adagrad", "Adam", "Momentum"}
UNCOMPARED = re.compile(
    # It counts cells beyond the padding, which ONNX Runtime does not.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # These expect the draws of one generator.
    "|bernoulli|training_dropout(?!_zero)"
    # Written out as a sum and a logarithm, it cannot keep the digits that are expected.
    "|logsoftmax_small_log_probability.*expanded"
)
PARTS = 16


@functools.cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if not UNCOMPARED.search(case.name)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_matches(got, want, case):
    if want is None or isinstance(want, list):
        assert type(got) is type(want), case.name
        for part, wanted in zip(got or (), want or (), strict=True):
            assert_matches(part, as_array(wanted), case)
        return
    assert (got.dtype, got.shape) == (want.dtype, want.shape), case.name
    if want.dtype.kind in "biuO":
        np.testing.assert_array_equal(got, want, case.name)
    else:
        # ONNX's runner allows as much, and more for bfloat16. Not every GPU rounds erf so finely.
        relative = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
        got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_allclose(
            got, want, relative, max(case.atol, 1e-6 * bool(case.atol)), err_msg=case.name
        )


@pytest.mark.filterwarnings("ignore::abut.FallbackWarning")
@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part, device):
    """A GPU takes the single nodes. The graphs that spell those out add little but time there."""
    cases = [case for case in node_cases() if device == "cpu" or len(case.model.graph.node) == 1]
    for case in cases[len(cases) * part // PARTS : len(cases) * (part + 1) // PARTS]:
        if (op := case.model.graph.node[0].op_type) in REFUSED:
            with pytest.raises(abut.UnsupportedError, match=f"{op}.*does not have"):
                abut.onnx_backend.prepare(case.model)
            continue
        prepared = abut.onnx_backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(map(as_array, inputs)))
            for got, want in zip(results, map(as_array, outputs), strict=True):
                assert_matches(got, want, case)


def test_einsum_cases_in_float32(device):
    """ONNX has them only in float64."""
    for case in node_cases():
        if (proto := case.model.graph.node[0]).op_type == "Einsum":
            inputs = {n: x.astype("f4") for n, x in zip("abc", case.data_sets[0][0], strict=False)}
            check(*single("Einsum", inputs, equation=proto.attribute[0].s), device)


def test_run_node():
    concat = onnx.helper.make_node("Concat", ["a", "b"], ["c"], axis=1)
    a, b = normal(2, 3), normal(2, 4)
    (c,) = abut.onnx_backend.run_node(concat, [a, b])
    np.testing.assert_array_equal(c, np.concatenate([a, b], 1))
    assert abut.onnx_backend.supports_device("CPU")


LARGE = ("bvlc_alexnet", "densenet121", "inception_v2", "resnet50", "vgg19", "zfnet512")


@pytest.mark.parametrize(
    "name",
    [
        "inception_v1",
        "shufflenet",
        "squeezenet",
        *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE),
    ],
)
def test_light_models(name):
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    # Their weights are all equal, so a softmax would hide every mistake before it.
    if model.graph.node[-1].op_type == "Softmax":
        model.graph.output[0].name = model.graph.node.pop().input[0]
    (port,) = abut.load(model).inputs
    check(model, {port.name: normal(*port.shape)}, tolerance=1e-4)


def test_the_backend_passes_on_every_option_of_load(device, tmp_path):
    model, inputs = single("Add", {"a": (400,)}, {"b": normal(400)})
    wanted = expected(model, inputs)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert abut.onnx_backend.supports_device(device.upper())
    (y,) = abut.onnx_backend.run_model(model, inputs, device.upper(), external_data=tmp_path)
    assert_close({"y": y}, wanted)
    with pytest.raises(abut.ArgumentError, match="workers"):
        abut.onnx_backend.prepare(model, workers=1)
    assert not any(map(abut.onnx_backend.supports_device, ["TPU", "CUDA:99"]))
