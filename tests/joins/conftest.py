"""Lets a test choose who does a join's work, which abut otherwise decides from its size."""

import collections

import numpy as np
import pytest

from abut.backends.cpu.program import CpuProgram
from abut.compute.move import lowering as moves
from abut.interop.host import is_plain_tensor, is_tensor
from abut.joins import compiled, dense, devices, effort

PRICES = ("WAKING", "PLANNING", "COMPILING")


@pytest.fixture
def launches(monkeypatch):
    """The programs that have been launched during the test."""
    launched, launch = [], CpuProgram.launch
    monkeypatch.setattr(
        CpuProgram, "launch", lambda self, *memory: (launched.append(self), launch(self, *memory))
    )
    return launched


@pytest.fixture
def kernels(monkeypatch):
    """Every join that the kernels can do, they do."""
    monkeypatch.setattr(effort, "TINY", -1)
    monkeypatch.setattr(dense, "TINY_TENSOR_BYTES", 0)
    monkeypatch.setattr(dense, "_AT_ONCE_BYTES", 0)
    for price in PRICES:
        monkeypatch.setattr(effort, price, 0)


@pytest.fixture
def planned(monkeypatch, kernels):
    """Even dense inputs get a plan."""
    monkeypatch.setattr(dense, "try_join", lambda *arguments: None)


@pytest.fixture
def unplanned(monkeypatch, kernels):
    """Dense inputs never get a plan, and small ones meet the edges between tasks."""
    monkeypatch.setattr(dense, "_PLANNED_BYTES", float("inf"))
    monkeypatch.setattr(dense, "_programs", {})
    monkeypatch.setattr(compiled, "_programs", {})
    for size in ("_TASK_BYTES", "_NARROW_TASK_BYTES", "_DENSE_TASK_BYTES", "_LEAST_PIECE_BYTES"):
        monkeypatch.setattr(moves, size, 50)


@pytest.fixture(params=["library", "kernels", "unplanned", "at once", "vulkan", "opencl", "cuda"])
def route(request, monkeypatch, require):
    """As in a fresh process; with generated code forced, in each of its ways; on each GPU."""
    if request.param == "library":
        for kind in list(compiled.readers):
            monkeypatch.delitem(compiled.readers, kind)
        monkeypatch.setattr(effort, "_spent", collections.Counter())
        monkeypatch.setattr(effort, "WAKING", float("inf"))
        monkeypatch.setattr(effort, "WAKING_TINY_JOINS", 0)
    elif request.param == "at once":
        request.getfixturevalue("kernels")
        monkeypatch.setattr(dense, "_AT_ONCE_BYTES", 1 << 30)
    else:
        request.getfixturevalue("unplanned" if request.param == "unplanned" else "planned")
    if request.param in ("vulkan", "opencl", "cuda"):
        monkeypatch.setattr(compiled, "try_join", _by_way_of(require(request.param)))
    return request.param


def _by_way_of(gpu):
    """Stands in for the CPU's kernels, with the joins that a GPU can take."""
    on_cpu = compiled.try_join

    def join(request, parts, whole):
        arrays = [*parts, parts[0] if whole is None else whole]
        is_plain = all(type(x) is np.ndarray for x in arrays) or all(
            is_tensor(x) and is_plain_tensor(x) for x in arrays
        )
        if request.splits or not is_plain or len({part.ndim for part in parts}) > 1:
            return on_cpu(request, parts, whole)
        return devices.there_and_back(request._replace(device=(f"{gpu}:0", "cpu")), parts, whole)

    return join
