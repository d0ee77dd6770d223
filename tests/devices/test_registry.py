"""Which device a name or a list of names comes to."""

import numpy as np
import pytest
from support import run_python

import abut
from abut.backends import registry
from abut.backends.gpu.backend import Adapter


@pytest.fixture
def machine(monkeypatch):
    """One with a software Vulkan driver, two OpenCL cards, and no CUDA."""
    found = {
        "cuda": "no cuda device was found: install its driver",
        "vulkan": [Adapter("software", True, None)],
        "opencl": [Adapter("card", False, None)] * 2,
    }
    monkeypatch.setattr(registry, "_adapters", found.get)


def chosen(names):
    return [device.name for device in registry.choose(names)]


def test_devices_says_which_are_software(machine):
    listed = [(device.name, device.is_software) for device in abut.devices()]
    assert listed == [("cpu", False), ("vulkan:0", True), ("opencl:0", False), ("opencl:1", False)]
    assert list(registry.missing_devices()) == ["cuda"]


def test_a_list_passes_over_what_is_missing_or_software(machine):
    assert chosen(["cuda", "vulkan", "opencl:1", "cpu"]) == ["opencl:1", "cpu"]
    assert chosen(["vulkan", "cpu"]) == ["cpu"]
    assert chosen(["cuda", "vulkan"]) == chosen("vulkan") == ["vulkan:0"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("cuda", "install its driver"),
        (["cuda"], "install its driver"),
        ("opencl:2", "expected one of .'opencl:0', 'opencl:1'"),
        (["cpu", "rocm"], "device is 'rocm'"),
        (3, "device is 3"),
    ],
)
def test_what_is_not_there_is_an_error(machine, names, words):
    with pytest.raises(abut.DeviceError, match=words):
        registry.choose(names)


def test_a_missing_package_is_named():
    printed = run_python("""
        import sys
        sys.modules.update(wgpu=None, pyopencl=None, cuda=None)
        import abut
        print([device.name for device in abut.devices()])
        try:
            abut.stack([[1.0]], device=["vulkan", "opencl", "cuda"])
        except abut.DeviceError as error:
            print(error)
    """)
    assert printed.startswith("['cpu']")
    assert all(f"pip install 'abut[{kind}]'" in printed for kind in ("vulkan", "opencl", "cuda"))


@pytest.mark.parametrize(("kind", "interface"), [("metal", "Metal"), ("directx", "D3D12")])
def test_wgpus_other_adapters_are_devices(kind, interface, require, monkeypatch):
    """Vulkan's adapter stands in, under the other's name."""
    from abut.backends.gpu import vulkan

    require("vulkan")
    offered = vulkan.wgpu.gpu.enumerate_adapters_sync()
    real = next(one for one in offered if one.info["backend_type"] == "Vulkan")
    monkeypatch.setitem(real.info, "backend_type", interface)
    monkeypatch.setattr(vulkan.wgpu.gpu, "enumerate_adapters_sync", lambda: [real])
    monkeypatch.setattr(registry, "_adapters", registry._adapters.__wrapped__)
    monkeypatch.setattr(registry, "_opened", {})
    joined = abut.concatenate([abut.to_device(np.arange(3, dtype="f4"), kind)] * 2)
    assert (joined.device, joined.numpy().tolist()) == (f"{kind}:0", [0, 1, 2] * 2)
