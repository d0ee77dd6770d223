"""All that needs LLVM. It takes 50 MB, so a process whose kernels are cached goes without."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from abut.backends.cpu.elf import kept_forever
from abut.backends.cpu.processor import Processor, host_processor

_numbers = itertools.count()


def describe_host() -> tuple[str, str, str]:
    """The triple, the processor's name and its features."""
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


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


def link(code: bytes, entry: str, imports: Iterable[str]) -> int:
    """Loads an object file for good, and gives the address of `entry`. `imports` are Python's."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in imports:
        library.import_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value)
    if sys.platform == "win32":  # which a function with a large frame calls, to touch each page
        probe = ctypes.WinDLL("ntdll")["__chkstk"]
        library.import_symbol("__chkstk", ctypes.cast(probe, ctypes.c_void_p).value)
    tracker = library.export_symbol(entry).link(_linker(), f"kernel{next(_numbers)}")
    return int(kept_forever(tracker)[entry])


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.settings, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    has_jit_link = sys.platform != "win32"  # llvmlite is built without it there
    machine = _machine(host_processor())
    return kept_forever(llvm.create_lljit_compiler(machine, use_jit_link=has_jit_link))
