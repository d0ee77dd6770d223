"""Loads a kernel's object file on x86-64 Linux, where that is too little work to load LLVM for.

A kernel is code and constants, which refer to each other and to functions by 32-bit distances.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
from typing import Any, NamedTuple

from abut.ir.errors import DeviceError

_X86_64 = (b"\x7fELF\x02\x01", 62)  # how the file starts, and its machine
_CONTENT, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # a section's flags
_DISTANCE, _CALL = 2, 4  # kinds of relocation
_JUMP = b"\xff\x25\0\0\0\0"  # to the address that follows, since a library may lie far off


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # the section with its symbols, or with their names
    target: int  # the section that its relocations are for
    alignment: int

    def content(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


def link(code: bytes, entry: str) -> int | None:
    """Loads it for good, and gives the address of `entry`. None leaves any other file to LLVM."""
    start, machine, table, count = struct.unpack_from("<6s12xH20xQ12xH", code)
    if sys.platform != "linux" or (start, machine) != _X86_64:
        return None
    headers = struct.iter_unpack("<4xIQ8xQQIIQ8x", code[table : table + 64 * count])
    sections, image, starts = list(map(_Section._make, headers)), bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            if section.flags & _WRITTEN or section.kind != _CONTENT:
                return None
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += section.content(code)
    (symbols,) = (section for section in sections if section.kind == _SYMBOLS)
    texts, listed = sections[symbols.link].content(code), list[tuple[str, int, bool]]()
    for text, number, offset in struct.iter_unpack("<I2xHQ8x", symbols.content(code)):
        name = texts[text : texts.index(0, text)].decode()
        if is_imported := bool(name) and not number:
            if not hasattr(ctypes.pythonapi, name):  # which finds all of the process's functions
                return None
            address, offset = ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p), len(image)
            image += _JUMP + bytes(address)
        listed.append((name, starts.get(number, 0) + offset, is_imported))
    for section in (section for section in sections if section.kind == _RELOCATIONS):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content(code)):
            (_, goal, is_imported), place = listed[symbol], starts[section.target] + offset
            if kind != _CALL and (kind != _DISTANCE or is_imported):
                return None
            struct.pack_into("<i", image, place, goal + addend - place)
    return _executable(image) + next(offset for name, offset, _ in listed if name == entry)


def kept_forever(owner: Any) -> Any:
    """Workers may still be running code while the interpreter frees its objects at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return owner


def _executable(image: bytearray) -> int:
    pages = kept_forever(mmap.mmap(-1, len(image), access=mmap.ACCESS_COPY))
    pages[:] = image
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    span = (ctypes.c_void_p(address), ctypes.c_size_t(len(image)))
    if ctypes.pythonapi.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
        raise DeviceError("the system does not let this process run the code that it generates")
    return address
