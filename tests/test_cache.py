"""Whatever happens to the kernel cache, results stay right."""

import os
import platform
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python

from abut.backends import cache

PROGRAM = """
    import abut, numpy as np
    g = abut.Graph()
    g.output(g.relu(g.input("x", (4,))))
    print(abut.load(g)(np.array([-1, 0, 1, 2], np.float32)))
"""
RESULT = "[0. 0. 1. 2.]\n"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ABUT_CACHE_DIR", str(tmp_path))


def test_code_is_built_once_for_each_compiler():
    assert cache.compiled("kernel", "one processor", lambda: b"first") == b"first"
    assert cache.compiled("kernel", "one processor", lambda: b"second") == b"first"
    assert cache.compiled("kernel", "another", lambda: b"third") == b"third"
    assert {
        stat.S_IMODE(path.stat().st_mode) & 0o77 for path in [cache.folder(), *cache.entries()]
    } == {0}


def test_eight_processes_at_once_then_a_warm_one_then_damaged_entries():
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(run_python, [PROGRAM] * 8)) == {RESULT}
    written = {path: path.stat().st_mtime_ns for path in cache.entries()}
    assert run_python(PROGRAM) == RESULT
    assert {path: path.stat().st_mtime_ns for path in cache.entries()} == written

    first, second, *_ = written
    first.write_bytes(second.read_bytes())  # whole, but made for something else
    second.write_bytes(second.read_bytes()[:-9] + b"\xcc" * 9)
    assert run_python(PROGRAM) == RESULT


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs ELF")
def test_only_a_process_that_compiles_loads_llvm():
    program = f"{PROGRAM}    import sys; print('llvmlite.binding' in sys.modules)"
    assert [run_python(program) for _ in range(2)] == [f"{RESULT}True\n", f"{RESULT}False\n"]


def test_llvm_links_what_abut_does_not():
    elsewhere = "from abut.backends.cpu import elf; elf._X86_64 = None"
    assert run_python(f"    {elsewhere}{PROGRAM}") == RESULT


def test_a_folder_that_others_can_write_is_not_trusted():
    cache.compiled("kernel", "compiler", lambda: b"planted")
    cache.folder().chmod(0o777)
    assert cache.compiled("kernel", "compiler", lambda: b"built") == b"built"


def test_a_disk_that_takes_nothing(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))"
    assert run_python(f"    {full}{PROGRAM}") == RESULT
    assert cache.entries() == []
    cache.folder().rmdir()
    cache.folder().touch()  # no folder can be made here now, whoever asks
    assert cache.compiled("kernel", "compiler", lambda: b"built") == b"built"


def test_the_oldest_entries_go_first(monkeypatch):
    cache.folder().mkdir(0o700)
    for age in range(5):
        (path := cache.folder() / f"{age}.kernel").write_bytes(bytes(100))
        os.utime(path, (0, 1000 - age))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 250)
    cache.compiled("kernel", "compiler", lambda: b"new")
    assert sorted(path.stem for path in cache.entries() if len(path.stem) == 1) == ["0", "1"]


def test_sources_can_be_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("ABUT_DUMP_DIR", str(tmp_path / "dump"))
    assert run_python(PROGRAM) == RESULT
    assert any(
        path.read_text().startswith("; map_reduce") for path in (tmp_path / "dump").iterdir()
    )
