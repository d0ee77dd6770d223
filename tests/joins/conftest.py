"""Lets a test choose who does a join's work, which abut otherwise decides from its size."""

import collections

import pytest

from abut.backends.cpu.backend import CpuProgram
from abut.joins import compiled, functions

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
    monkeypatch.setattr(functions, "TINY_BYTES", -1)
    for price in PRICES:
        monkeypatch.setattr(compiled, price, 0)


@pytest.fixture(params=["library", "kernels"])
def route(request, monkeypatch):
    """Runs a test twice: as in a fresh process with small inputs, and with the kernels forced."""
    if request.param == "kernels":
        request.getfixturevalue("kernels")
    else:
        monkeypatch.setattr(compiled, "_walks", {})
        monkeypatch.setattr(compiled, "_spent", collections.Counter())
        monkeypatch.setattr(compiled, "WAKING_EFFORT", float("inf"))
    return request.param
