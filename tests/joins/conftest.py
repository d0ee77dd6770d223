"""Lets a test choose who does a join's work, which abut otherwise decides from its size."""

import functools
import math

import pytest

from abut.backends.cpu.program import CpuProgram
from abut.compute.move import lowering as moves
from abut.joins.policy import Policy, policy

UNLOADED = {"loading": math.inf, "loading_calls": math.inf}
EAGER = {"tiny": -1, "at_once": 0, "loading": 0, "planning": 0, "compiling": 0, "weaving": 0}
POLICIES = {
    "library": UNLOADED,
    "kernels": EAGER | {"has_fast_path": False},
    "unplanned": EAGER,
    "at once": EAGER | {"at_once": 1 << 30},
    **{
        gpu: UNLOADED | {"tiny": -1, "device": (f"{gpu}:0", "cpu")}
        for gpu in ("vulkan", "opencl", "cuda")
    },
}


@pytest.fixture
def launches(monkeypatch):
    """The programs that have been launched during the test."""
    launched, launch = [], CpuProgram.launch
    monkeypatch.setattr(
        CpuProgram, "launch", lambda self, *memory: (launched.append(self), launch(self, *memory))
    )
    return launched


@pytest.fixture
def choose(request):
    """Puts a new policy in force for the rest of the test."""

    def enter(**options):
        context = policy.replaced_by(Policy(**options))
        context.__enter__()
        request.addfinalizer(functools.partial(context.__exit__, None, None, None))

    return enter


@pytest.fixture
def kernels(choose):
    """Every join that the kernels can do, they do."""
    choose(**EAGER)


@pytest.fixture
def planned(choose):
    """Even dense inputs get a plan."""
    choose(**POLICIES["kernels"])


@pytest.fixture
def unplanned(monkeypatch, kernels):
    """Small dense inputs meet the edges between tasks."""
    for size in ("_TASK_BYTES", "_NARROW_TASK_BYTES", "_DENSE_TASK_BYTES", "_LEAST_PIECE_BYTES"):
        monkeypatch.setattr(moves, size, 50)


@pytest.fixture(params=POLICIES)
def route(request, choose, require):
    """As in a fresh process; with generated code forced, in each of its ways; on each GPU."""
    if "device" in POLICIES[request.param]:
        require(request.param)
    if request.param == "unplanned":
        request.getfixturevalue("unplanned")
    choose(**POLICIES[request.param])
    return request.param
