"""Lets a test choose who does a join's work, which abut otherwise decides from its size."""

import collections

import pytest

from abut.backends.cpu.backend import CpuProgram
from abut.joins import compiled, functions
from abut.lowering import moves

PRICES = ("WAKING_EFFORT", "PLANNING_EFFORT", "COMPILING_EFFORT")


@pytest.fixture
def launches(monkeypatch):
    """The programs that have been launched during the test."""
    launched, launch = [], CpuProgram.launch
    monkeypatch.setattr(
        CpuProgram, "launch", lambda self, bases: (launched.append(self), launch(self, bases))
    )
    return launched


@pytest.fixture
def kernels(monkeypatch):
    """Every join that the kernels can do, they do."""
    monkeypatch.setattr(functions, "TINY_EFFORT", -1)
    for price in (*PRICES, "DENSE_SIGHTINGS"):
        monkeypatch.setattr(compiled, price, 0)


@pytest.fixture(params=["library", "kernels", "unplanned"])
def route(request, monkeypatch):
    """As in a fresh process; with the kernels forced; and so, but unplanned if dense."""
    if request.param == "library":
        monkeypatch.setattr(compiled, "_walks", {})
        monkeypatch.setattr(compiled, "_spent", collections.Counter())
        monkeypatch.setattr(compiled, "WAKING_EFFORT", float("inf"))
    else:
        request.getfixturevalue("kernels")
    if request.param == "unplanned":
        monkeypatch.setattr(compiled, "_programs", {})
        monkeypatch.setattr(compiled, "DENSE_SIGHTINGS", float("inf"))
        # Small inputs then meet the edges between tasks that otherwise only large ones do.
        for size in ("_TASK_BYTES", "_NARROW_TASK_BYTES", "_LEAST_PIECE_BYTES"):
            monkeypatch.setattr(moves, size, 50)
    return request.param
