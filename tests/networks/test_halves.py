"""Weights that lose nothing in 16 bits take half the room, and give the very same results."""

import dataclasses

import numpy as np
import pytest
from oracle import check, model_of, node, normal, runner_of, weights
from support import assert_same
from test_kernels import run_against_guard_pages

import abut
from abut.backends.cpu.backend import CpuBackend
from abut.compute import halves

ROUNDINGS = {
    "bfloat16": lambda x: (x.view(np.uint32) & 0xFFFF_0000).view(np.float32),
    "float16": lambda x: x.astype(np.float16).astype(np.float32),
}
LAYERS = {
    "one row": (node("MatMul", "x w", "y"), (1, 130), (130, 203)),
    "many rows": (node("Gemm", "x w", "y", transB=1), (150, 130), (203, 130)),
    "a window": (
        node("Conv", "x w", "y", strides=[3, 3], group=2),
        (1, 70, 19, 20),
        (54, 35, 3, 3),
    ),
}


def case(layer, values):
    one, shape, _ = LAYERS[layer]
    inputs = {"x": normal(*shape)}
    return model_of([one], inputs, "y", {"w": values}), inputs


def stored_bits(model):
    (ready,) = runner_of(model).stages[0].exact.values()
    (view,) = (x.arguments["weights"] for x in ready.plan.steps if "weights" in x.arguments)
    return 8 * view.dtype.itemsize


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_results_do_not_change(layer, rounding, device, monkeypatch):
    values = weights(*LAYERS[layer][2])
    values.flat[:3] = -0.0, 2.0**-24, 3e-6  # below float16's normal range
    proto, inputs = case(layer, ROUNDINGS[rounding](values))
    check(proto, inputs, device)
    narrow = abut.load(proto, device=device)
    monkeypatch.setattr(halves, "_LEAST_BYTES", 1 << 40)
    wide = abut.load(proto, device=device)
    assert (stored_bits(narrow), stored_bits(wide)) == (16, 32)
    assert_same(narrow(inputs["x"]), wide(inputs["x"]))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("has_spare_pipes", [False, True])
def test_either_way_to_widen_stays_inside_every_buffer(
    layer, rounding, has_spare_pipes, monkeypatch
):
    def prepared(self, threads=None, original=CpuBackend.__init__):
        original(self, threads)
        features = self.target.features - {"sse4a"} | ({"sse4a"} if has_spare_pipes else set())
        self.target = dataclasses.replace(self.target, features=features)

    proto, inputs = case(layer, ROUNDINGS[rounding](weights(*LAYERS[layer][2])))
    want = abut.load(proto)(inputs["x"])
    monkeypatch.setattr(CpuBackend, "__init__", prepared)
    got = run_against_guard_pages(proto, inputs, "end").view(np.float32)
    assert_same(got.reshape(want.shape), want)


@pytest.mark.parametrize("odd", [1 + 2.0**-11, 2.0**-25 * 3, 65536 + 64, np.float32(0.1)])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_one_weight_that_would_change_keeps_them_all_wide(rounding, odd):
    values = ROUNDINGS[rounding](weights(130, 203))
    values[-1, -1] = odd
    proto, _ = case("one row", values)
    model, is_exact = abut.load(proto), ROUNDINGS["bfloat16"](values[-1, -1:]) == np.float32(odd)
    assert stored_bits(model) == (16 if is_exact and rounding == "bfloat16" else 32)
    assert model(np.eye(1, 130, 129, np.float32))[0, -1] == np.float32(odd)
