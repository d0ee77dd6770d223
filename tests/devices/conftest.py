"""Back ends under limits other than their own, and a record of what they are given to do."""

import dataclasses

import pytest

from abut.backends import registry
from abut.backends.gpu.backend import GpuBackend
from abut.interop.device import Library


@pytest.fixture
def backend(gpu):
    return registry.open_gpu(f"{gpu}:0")


@pytest.fixture(scope="session")
def _baseline_backends():
    return {}


@pytest.fixture
def baseline(require, monkeypatch, _baseline_backends):
    """Makes "vulkan" a device that has only what WebGPU promises of every one."""
    require("vulkan")
    monkeypatch.setenv("ABUT_VULKAN_LIMITS", "baseline")
    monkeypatch.setattr(registry, "_opened", _baseline_backends)
    return registry.open_gpu("vulkan:0")


@pytest.fixture
def limit(monkeypatch):
    """Lowers limits of a back end, so that small arrays meet them."""

    def lower(backend, **limits):
        monkeypatch.setattr(backend, "target", dataclasses.replace(backend.target, **limits))
        monkeypatch.setattr("abut.joins.policy.policy.programs", {})
        return Library(backend)

    return lower


@pytest.fixture
def queued(monkeypatch):
    """For each run of a program, the names of its kernels; and "wait" for each wait."""
    from abut.backends.gpu.program import GpuProgram

    events, run, submit = [], GpuProgram.run, GpuBackend.submit

    def recorded_run(self, *arguments):
        events.append([call.step.kernel.name for call in self._calls])
        run(self, *arguments)

    def recorded_submit(self, commands, inbound=(), outbound=(), stream=None):
        if any(hasattr(memory, "dtype") for memory, _ in (*inbound, *outbound)):
            events.append("wait")
        submit(self, commands, inbound, outbound, stream)

    monkeypatch.setattr(GpuProgram, "run", recorded_run)
    monkeypatch.setattr(GpuBackend, "submit", recorded_submit)
    return events
