"""A model's idle memory goes back, and the limits of a control group are seen."""

import time
import weakref

import numpy as np
import pytest
from cases import single
from oracle import parsed

import abut
from abut.backends import idle
from abut.backends.cpu import machine
from abut.backends.cpu.backend import CpuBackend

WIDE = parsed(
    "(float[N, 1] x, float[1024] z) => (y) { s = Add(x, z) t = Softmax<axis=0>(s) y = ArgMax(t) }"
)
ROW = np.zeros(1024, np.float32)


@pytest.fixture
def arena_bytes(monkeypatch):
    """Gives the size of the arenas that are alive."""
    made, allocate = [], CpuBackend.allocate

    def noted(self, nbytes):
        made.append(weakref.ref(arena := allocate(self, nbytes)))
        return arena

    monkeypatch.setattr(CpuBackend, "allocate", noted)
    return lambda: sum(arena().nbytes for arena in made if arena() is not None)


def column(rows):
    return np.zeros((rows, 1), np.float32)


def test_a_large_arena_goes_back_when_only_small_runs_follow(arena_bytes, monkeypatch):
    monkeypatch.setattr(idle, "SWEEP_SECONDS", 0.05)
    model = abut.load(WIDE)
    model(column(20_000), ROW)
    for _ in range(1000):
        model(column(10), ROW)
        if arena_bytes() < 1 << 20:
            break
        time.sleep(0.01)
    assert 0 < arena_bytes() < 1 << 20


@pytest.mark.parametrize("end", [abut.Model.close, lambda _: abut.release_memory()])
def test_a_large_arena_can_be_given_back_at_once(end, arena_bytes, monkeypatch):
    monkeypatch.setattr(idle, "SWEEP_SECONDS", 30)
    (model := abut.load(WIDE))(column(20_000), ROW)
    assert arena_bytes() > 64 << 20
    end(model)
    assert not arena_bytes()


def test_an_idle_arena_does_not_count_against_the_next_run(arena_bytes, monkeypatch):
    monkeypatch.setattr(idle, "SWEEP_SECONDS", 30)
    (model := abut.load(WIDE))(column(24_000), ROW)
    limit = arena_bytes() * 5 // 4
    monkeypatch.setattr("abut.operators.limits.available_bytes", lambda: limit - arena_bytes())
    assert model(column(20_000), ROW).shape == (1, 1024)


@pytest.mark.parametrize("own", ["/", "/slurm/job", "/slurm/job/step"])
@pytest.mark.parametrize(
    ("tree", "limit", "usage", "prefix"),
    [
        ("", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_memory_in_use_counts_against_a_limit(
    tree, limit, usage, prefix, own, tmp_path, monkeypatch
):
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    (tmp_path / "memberships").write_text(f"3:cpu,cpuacct:/other\n0:{tree}:{own}\n")
    (group := tmp_path / tree / own[1:].removesuffix("/step")).mkdir(parents=True, exist_ok=True)
    (group / limit).write_text("200000000\n")
    (group / usage).write_text("190000000\n")
    (group / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file 30000000\n")
    with pytest.raises(abut.UnsupportedError, match="only 40,000,000 are available"):
        abut.load(single("Expand", {"a": (1,)}, {"b": [25_000_000]})[0])
