"""Every kernel compiles for CUDA, which takes no GPU."""

import os

import numpy as np
import pytest
from cases import CASES
from test_resident_joins import CASTS, SHAPES

import abut
from abut.backends import registry
from abut.backends.gpu.backend import Adapter, GpuBackend
from abut.backends.gpu.memory import ALL_MEMORY, DeviceBlock
from abut.backends.gpu.process import Holder
from abut.compute.peaks import measure_peaks

if not os.environ.get("CI"):
    pytest.importorskip("cuda.bindings")
from abut.backends.gpu import cuda


class Compiler(GpuBackend):
    """Compiles what it is given as the CUDA back end does, and runs none of it."""

    def __init__(self):
        super().__init__("cuda:0", cuda.target_of(132, 1 << 36, 90), 0)
        self.compiled = set()

    def _create(self, nbytes):
        return DeviceBlock(0, nbytes)

    def bank(self, block, offset):
        return ALL_MEMORY, offset

    def _compile(self, variant):
        return cuda.machine_code(variant, "sm_90")[0]

    def bind(self, calls, table, is_open=False):
        assert all(code[:4] == b"\x7fELF" for code in self.kernels([*map(cuda.variant_of, calls)]))
        self.compiled.update(call.step.kernel.name for call in calls)
        return Holder()

    def submit(self, *arguments):
        pass

    update = resize = _create_staging = _execute = _wait = submit


@pytest.fixture
def compiled(monkeypatch):
    backend = Compiler()
    monkeypatch.setattr(registry, "choose", lambda name: [abut.Device("cuda:0", "")])
    monkeypatch.setattr(registry, "open_gpu", lambda name: backend)
    return backend.compiled


@pytest.mark.parametrize("name", CASES)
def test_network_kernels(name, compiled):
    model, inputs = CASES[name]
    abut.load(model, device="cuda").run(inputs)
    assert compiled


@pytest.mark.parametrize("name", SHAPES)
def test_move_kernels(name, compiled):
    rows, widths, dtype, kernel = SHAPES[name]
    whole = abut.concatenate([abut.to_device(np.ones((rows, n), dtype), "cuda") for n in widths], 1)
    abut.split(whole, np.cumsum(widths[:-1]), 1, copy=True)
    assert kernel in compiled


def test_conversions(compiled):
    for source, target in CASTS:
        abut.stack([np.ones(9, source)], dtype=target, casting="unsafe", device="cuda")
    abut.stack([np.ones(9, "f4")] * 2, dtype="i1", quant=abut.Quant(2), pad="end", device="cuda")
    measure_peaks(registry.open_gpu("cuda:0"))
    assert compiled == {"move_rows", "map_reduce", "multiply_add"}


def test_without_a_gpu_cuda_is_an_error():
    if cuda.adapters():
        pytest.skip("there is a CUDA device")
    with pytest.raises(abut.DeviceError, match="install NVIDIA's driver"):
        abut.stack([np.ones(3)], device="cuda")


def test_a_card_that_nvrtc_cannot_compile_for_is_passed_over(monkeypatch):
    assert not cuda.obstacle(90)
    old = Adapter("GTX 780", False, None, cuda.obstacle(35))
    monkeypatch.setattr(cuda, "adapters", lambda: [old])
    monkeypatch.setattr(registry, "_adapters", registry._adapters.__wrapped__)
    model, _ = CASES["softmax"]
    assert abut.load(model, device=["cuda", "cpu"]).device == "cpu"
    with pytest.raises(abut.DeviceError, match=r"compute capability 3\.5"):
        abut.load(model, device="cuda")
