"""Settings and fixtures that every test shares."""

import getpass
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from abut.backends.registry import missing_devices

GPUS = [
    "vulkan",
    "opencl",
    "cuda",
    *{"darwin": ["metal"], "win32": ["directx"]}.get(sys.platform, []),
]

# Kernels survive from one run to the next, but stay out of the user's own cache.
os.environ.setdefault(
    "ABUT_CACHE_DIR", str(Path(tempfile.gettempdir(), f"abut-tests-{getpass.getuser()}"))
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# An example that compiles a kernel is slow, so there is no deadline.
settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=2000, derandomize=False
)
settings.load_profile("quick")


def pytest_itemcollected(item):
    """Software drivers take long to compile, PoCL most of all. `make test` leaves these to CI."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names, file = {value for value in values if isinstance(value, str)}, item.path
    is_network = file.parent.name == "networks" and file.name != "test_kernels.py"
    if is_network and not names.isdisjoint({"opencl", "vulkan", "emulated"}):
        item.add_marker("drivers")


@pytest.fixture
def require():
    """Gives a device's name if it is present. CI has software drivers for all but CUDA."""

    def present(name):
        if name != "cpu" and (reason := missing_devices().get(name)):
            (pytest.fail if os.environ.get("CI") and name != "cuda" else pytest.skip)(reason)
        return name

    return present


@pytest.fixture(params=["cpu", *GPUS])
def device(request, require):
    return require(request.param)


@pytest.fixture(params=GPUS)
def gpu(request, require):
    return require(request.param)
