"""Compiles kernels for a processor with LLVM, and loads them into this process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from abut.backends import cache
from abut.backends.cpu.render import ENTRY, render
from abut.ir.errors import DeviceError
from abut.ir.forks import fork_lock
from abut.ir.step import Kernel
from abut.lang import Parameter, Type, trace

_LIMITS = {"avx2": ("haswell", "avx2,fma,f16c"), "sse": ("x86-64", "sse2")}


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: frozenset[str]
    settings: str  # the features as LLVM takes them

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16

    @staticmethod
    def with_features(triple: str, name: str, features: str) -> Processor:
        enabled = features.split(",")
        return Processor(triple, name, frozenset(enabled), ",".join(f"+{one}" for one in enabled))


class Compiled(NamedTuple):
    address: int
    parameters: tuple[Parameter, ...]


@functools.cache
def host_processor() -> Processor:
    """This machine's processor, or the older one that `ABUT_CPU_LIMIT` names."""
    triple, found = llvm.get_process_triple(), llvm.get_host_cpu_features()
    features = frozenset(name for name, present in found.items() if present)
    if limit := os.environ.get("ABUT_CPU_LIMIT"):
        if limit not in _LIMITS or not features.issuperset(_LIMITS[limit][1].split(",")):
            raise DeviceError(
                f"ABUT_CPU_LIMIT is {limit!r}; expected avx2 or sse, if the CPU has it"
            )
        return Processor.with_features(triple, *_LIMITS[limit])
    return Processor(triple, llvm.get_host_cpu_name(), features, found.flatten())


def object_code(source: str, processor: Processor) -> bytes:
    machine = _machine(processor)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    # Kernels come vectorised and unrolled, so more passes would add only to the compile time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # Kernels come in a good order too. The scheduler would hoist loads until the sums spill.
    # The option is the whole process's, so it is put back for other users of llvmlite.
    llvm.set_option("abut", "-enable-misched=false")
    try:
        return bytes(machine.emit_object(module))
    finally:
        llvm.set_option("abut", "-enable-misched=true")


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
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in imports:
        library.import_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value)
    tracker = library.export_symbol(ENTRY).link(_linker(), f"kernel{len(_trackers)}")
    _trackers.append(_keep_forever(tracker))
    return Compiled(
        tracker[ENTRY],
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
    compiler = f"{_SOURCES} {llvm.llvm_version_info} {machine}"
    return cache.compiled(name, compiler, lambda: _build(kernel))


def _build(kernel: Kernel) -> bytes:
    """A line of JSON with what the code needs from Python and from its step, then the code."""
    processor, function = host_processor(), trace(kernel)
    cache.dump(source := render(function, processor.triple))
    imports = re.findall(r"^declare \S+ @(_?Py\w+)", source, re.MULTILINE)
    header = json.dumps([imports, list(function.parameters)])
    return header.encode() + b"\n" + object_code(source, processor)


@functools.cache
def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _keep_forever(owner: Any) -> Any:
    """Workers may still be running code while the interpreter frees its objects at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.settings, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    return _keep_forever(llvm.create_lljit_compiler(_machine(host_processor()), use_jit_link=True))


_PACKAGE, _LAYERS = Path(__file__).parents[2], ("ir", "lang", "backends/cpu", "interop", "compute")
_SOURCES = _digest(*sorted(file for layer in _LAYERS for file in (_PACKAGE / layer).rglob("*.py")))
_loaded: dict[Kernel, Compiled] = {}
_trackers: list[Any] = []
