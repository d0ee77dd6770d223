"""Every kernel against ONNX Runtime, inside its bounds, and on processors other than this one."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import CASES, convolution, single, wild_grid
from oracle import assert_close, check, expected, normal, weights
from support import against_guard_page, guard_bytes

import abut
from abut import lang
from abut.backends.cpu import llvm, processor
from abut.backends.cpu.backend import CpuBackend
from abut.backends.cpu.extensions import render
from abut.backends.cpu.scheduler import launch, work
from abut.backends.interface import Place
from abut.compute.lowering import lower, new_context
from abut.compute.packing import PackedWeights
from abut.compute.suppression.kernel import suppress
from abut.ir.step import Step
from abut.ir.target import Target
from abut.ir.view import Buffer, View
from abut.lang import trace


def plan_of(model, **options):
    signature = abut.load(model, **options)._parts().usual
    assert len(signature.runner.stages) == 1
    return signature.runner.first_plan(signature.specs({})).plan


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, device):
    model, inputs = CASES[name]
    check(model, inputs, device)
    ((output, want),) = expected(model, inputs).items()
    with guard_bytes(want.shape, want.dtype) as out:
        abut.load(model, device=device).run(inputs, {output: out})
    assert_close({output: out}, {output: want})


def run_against_guard_pages(model, inputs, side, **options):
    """Each buffer, weights too, touches a page that would crash the process."""
    plan = plan_of(model, **options)
    views = [x for step in plan.steps for x in step.arguments.values() if isinstance(x, View)]
    given = {view.buffer: inputs[x.name] for x, view in plan.views.items() if x.name in inputs}
    twins = {view.buffer: Buffer(view.buffer.nbytes) for view in views}
    places, memories = {twin: Place(slot) for slot, twin in enumerate(twins.values())}, []
    for buffer in twins:
        unwritten = np.full(buffer.nbytes, 0xFF, np.uint8)
        values = given.get(buffer, unwritten if buffer.constant is None else buffer.constant)
        memories.append(against_guard_page(values, side))
    for step in plan.steps:
        step.arguments = {
            key: x._replace(buffer=twins[x.buffer]) if isinstance(x, View) else x
            for key, x in step.arguments.items()
        }
    CpuBackend().prepare(plan.steps, places).run(memories)
    return memories[places[twins[plan.operations[-1].target.buffer]].slot]


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("name", CASES)
def test_stays_inside_every_buffer(name, side):
    result = run_against_guard_pages(*CASES[name], side)
    ((output, want),) = expected(*CASES[name]).items()
    assert_close({output: result.view(want.dtype).reshape(want.shape)}, {output: want})


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_wild_positions_stay_inside_the_image(mode, padding, side):
    result = run_against_guard_pages(*wild_grid(mode=mode, padding_mode=padding), side)
    assert np.isfinite(result.view(np.float32)).all()


def test_the_cases_reach_every_method():
    deep = convolution((1, 256, 14, 14), 256, (3, 3), pads=[1, 1, 1, 1])  # only lowered, never run
    target, plans = (
        Target("cpu", 64, 2, 32, 1 << 20, 32 << 20),
        (plan_of(model) for model, _ in [*CASES.values(), deep]),
    )
    kernels = {
        step.kernel
        for plan in plans
        for step in lower(new_context(target, PackedWeights()), plan.operations)
    }
    assert {"convolve", "winograd", "slide_window", "map_reduce", "resample", "sample"} <= {
        k.name for k in kernels
    }
    variants = {k.structure[0] for k in kernels if k.name == "winograd"}
    assert len({variant.patch for variant in variants}) >= 5
    assert {variant.transforms_weights for variant in variants} == {False, True}


SAMPLE = (
    "first layer",
    "first layer, long rows",
    "few outputs",
    "sparse",
    "sparse with prologue",
    "pointwise with prologue",
    "3x3",
    "depthwise",
    "softmax",
    "linear",
    "tile",
)


def test_compiles_for_neon():
    neon = processor.Processor.with_features("aarch64-unknown-linux-gnu", "generic", "neon")
    target = Target("cpu", neon.vector_bytes, 4, neon.registers, 1 << 20, 8 << 20, neon.features)
    steps = [
        step
        for name in SAMPLE
        for step in lower(new_context(target, PackedWeights()), plan_of(CASES[name][0]).operations)
    ]
    for kernel in {launch(), work(), *(step.kernel for step in steps)}:
        code = llvm.object_code(render(trace(kernel), neon), neon)
        assert code[:4] == b"\x7fELF" and code[18] == 183  # the ELF number of AArch64


@pytest.mark.parametrize("limit", ["avx2", "sse"])
def test_older_processors(limit):
    if {"avx2": "avx2", "sse": "sse2"}[limit] not in processor.host_processor().features:
        pytest.skip(f"this processor cannot run {limit} code")
    program = f"import cases, oracle\nfor name in {SAMPLE}: oracle.check(*cases.CASES[name])"
    here = Path(__file__).parent
    settings = {
        "ABUT_CPU_LIMIT": limit,
        "PYTHONPATH": os.pathsep.join([str(here), str(here.parent), *sys.path]),
    }
    assert (
        subprocess.run([sys.executable, "-c", program], env=os.environ | settings).returncode == 0
    )


SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 88.5, -88.5, 200, -200, 3e38]
FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sqrt": np.sqrt,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Erf": np.vectorize(math.erf),
    "Relu": lambda x: np.maximum(x, 0),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_accurate_and_keep_nan(op):
    sizes = np.geomspace(1e-6, 80, 2000)
    x = np.concatenate([SPECIAL, sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[op](x.astype(np.float64)).astype(np.float32)
    got = abut.load(single(op, {"a": x})[0])(x)
    np.testing.assert_allclose(
        got, want, rtol=1e-5 if op in ("Sigmoid", "Softplus") else 2e-6, atol=1e-38
    )


@pytest.mark.parametrize(
    ("shape", "stride"), [((5, 3, 9, 12), 1), ((2, 3, 67, 40), 2), ((1, 3, 90, 31), 1)]
)
def test_lines_of_layers_in_bands(shape, stride, monkeypatch):
    monkeypatch.setattr("abut.compute.costs.cpu.BAND_SHARE", 8000 / CpuBackend(1).target.core_cache)
    g = abut.Graph()
    x = g.conv(g.input("x", shape), weights(8, 3, 3, 3), padding=1)
    wide = g.clip(g.conv(x, weights(48, 8, 1, 1), name="widen"), 0, 6)
    y = g.conv(
        g.conv(wide, weights(48, 1, 5, 5), groups=48, stride=stride, padding=2),
        weights(8, 48, 1, 1),
    )
    y = g.conv(y + x if stride == 1 else y, weights(64, 8, 3, 3), padding=[0, 1, 2, 1])
    g.output(
        g.op(
            "AveragePool",
            g.relu(y),
            kernel_shape=[3, 3],
            strides=[2, 2],
            pads=[1] * 4,
            count_include_pad=1,
        )
    )
    assert check(g, {"x": normal(*shape)}, threads=1).steps.count("widen") > 1


@pytest.mark.parametrize("side", ["start", "end"])
def test_suppression_stays_inside_its_buffers(side):
    low = np.arange(37, dtype=np.float32) // 2  # pairs of equal unit squares, along a diagonal
    arrays = {
        "boxes": np.stack([low, low, low + 1, low + 1, low * 0 + 1], 1),
        "chosen": np.zeros(37, np.uint8),
        "ranked": np.arange(37),
        "bounds": np.array([0, 37]),
        "kept": np.zeros((5, 19), np.float32),
    }
    views, backend = (
        {name: View.dense(x.shape, x.dtype) for name, x in arrays.items()},
        CpuBackend(),
    )
    step = Step(suppress(backend.target.lanes), (1,), {**views, "threshold": 0.5})
    memories = [against_guard_page(x, side) for x in arrays.values()]
    backend.prepare(
        [step], {view.buffer: Place(slot) for slot, view in enumerate(views.values())}
    ).run(memories)
    assert np.flatnonzero(memories[1]).tolist() == list(range(0, 37, 2))


def test_a_kernel_without_a_source_file_is_never_taken_from_the_cache():
    for number in (2.0, 3.0):
        source = f"def put(k):\n for _ in k.tasks(1):\n  k.writes('x').pointer[0] = {number}"
        exec(compile(source, "<stdin>", "exec"), names := {})
        x = np.zeros(1, np.float32)
        view = View.dense(x.shape, x.dtype)
        step = Step(lang.kernel(names["put"])(), (1,), {"x": view})
        CpuBackend().prepare([step], {view.buffer: Place(0)}).run([x])
        assert x[0] == number
