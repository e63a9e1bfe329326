"""Links an x86-64 ELF object into a position-independent image."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from ka.machine.image import Image
from ka.machine.objects import elf_sections, elf_symbols, undefined_symbols

_RELOCATIONS, _PROGRAM_BITS = 4, 1
_WRITABLE, _ALLOCATED = 1, 2
_RELATIVE = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32
_THROUGH_TABLE = (9, 41, 42)  # the three forms of R_X86_64_GOTPCREL
_STUB = bytes.fromhex("ff2502000000cccc") + bytes(8)  # jumps to the address in its second half


def unlinked(data: bytes, exports: Sequence[str]) -> Image:
    """The object as it is, for LLVM to link when it is loaded."""
    return Image(data, dict.fromkeys(exports, 0), tuple((name, 0) for name in undefined_symbols(data)), is_linked=False)


def link(data: bytes, exports: Sequence[str]) -> Image:
    """An object that needs more than relative addresses is left `unlinked`."""
    sections = elf_sections(data)
    code = bytearray()
    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _WRITABLE:
            return unlinked(data, exports)
        if section.flags & _ALLOCATED and section.kind == _PROGRAM_BITS:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += section.content(data)

    symbols = [(name, starts[home] + at if home in starts else None) for name, home, at in elf_symbols(data, sections)]
    stubs: dict[str, int] = {}
    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", section.content(data)):
                name, target = symbols[symbol]
                if kind not in _RELATIVE and (kind not in _THROUGH_TABLE or target is not None):
                    return unlinked(data, exports)
                if target is None:
                    if name not in stubs:
                        stubs[name] = len(code)
                        code += _STUB
                    target = stubs[name] + 8 * (kind in _THROUGH_TABLE)
                place = starts[section.info] + offset
                struct.pack_into("<i", code, place, target + addend - place)
    offsets = {name: offset for name, offset in symbols if name in exports and offset is not None}
    return Image(bytes(code), offsets, tuple((name, stub + 8) for name, stub in stubs.items()))
