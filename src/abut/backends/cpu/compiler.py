"""Takes kernels from the cache or compiles them, and loads them into this process."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import llvmlite

from abut.backends import cache
from abut.backends.cpu import elf
from abut.backends.cpu.extensions import render
from abut.backends.cpu.processor import host_processor
from abut.backends.cpu.render import ENTRY
from abut.ir.forks import fork_lock, imported
from abut.ir.step import Kernel
from abut.lang import Parameter, Type, trace

_LLVM = "abut.backends.cpu.llvm"


class Compiled(NamedTuple):
    address: int
    parameters: tuple[Parameter, ...]


def load(kernel: Kernel) -> Compiled:
    """The kernel's code in this process, where it stays until the process ends."""
    if (compiled := _loaded.get(kernel)) is None:
        with fork_lock:
            compiled = _loaded[kernel] = _loaded.get(kernel) or _link(kernel)
    return compiled


def is_loaded(kernel: Kernel) -> bool:
    return kernel in _loaded


def _link(kernel: Kernel) -> Compiled:
    header, _, code = _cached(kernel).partition(b"\n")
    imports, parameters = json.loads(header)
    address = elf.link(code, ENTRY) or imported(_LLVM).link(code, ENTRY, imports)
    return Compiled(
        address,
        tuple(
            Parameter(field, name, axis, Type(*type), writable)
            for field, name, axis, type, writable in parameters
        ),
    )


def _cached(kernel: Kernel) -> bytes:
    # Tracing a kernel takes ten times as long as loading it, so the key names what makes it.
    processor, own_file = host_processor(), Path(kernel.build.__code__.co_filename)
    if not own_file.is_file():  # typed at a prompt, so nothing would tell one version from the next
        return _build(kernel)
    name = f"{_digest(own_file)} {kernel.build.__qualname__}{kernel.structure}"
    machine = f"{processor.triple} {processor.name} {processor.settings}"
    compiler = f"{_SOURCES} {llvmlite.__version__} {machine}"
    return cache.compiled(name, compiler, lambda: _build(kernel))


def _build(kernel: Kernel) -> bytes:
    """A line of JSON with what the code needs from Python and from its step, then the code."""
    processor, function = host_processor(), trace(kernel)
    cache.dump(source := render(function, processor))
    imports = re.findall(r"^declare \S+ @(_?Py\w+)", source, re.MULTILINE)
    header = json.dumps([imports, list(function.parameters)])
    code: bytes = imported(_LLVM).object_code(source, processor)
    return header.encode() + b"\n" + code


@functools.cache
def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_PACKAGE, _LAYERS = Path(__file__).parents[2], ("ir", "lang", "backends/cpu", "interop", "compute")
_SOURCES = _digest(*sorted(file for layer in _LAYERS for file in (_PACKAGE / layer).rglob("*.py")))
_loaded: dict[Kernel, Compiled] = {}
