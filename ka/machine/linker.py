"""Links an x86-64 ELF object into a position-independent image."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ka.machine.image import Image

_X86_64 = 62
_SYMBOL_TABLE, _RELOCATIONS, _PROGRAM_BITS = 2, 4, 1
_WRITABLE, _ALLOCATED = 1, 2
_RELATIVE = (2, 4)  # R_X86_64_PC32 and R_X86_64_PLT32
_THROUGH_TABLE = (9, 41, 42)  # the three forms of R_X86_64_GOTPCREL
_STUB = bytes.fromhex("ff2502000000cccc") + bytes(8)  # jumps to the address in its second half


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(data: bytes, exports: Sequence[str]) -> Image:
    """An object that needs more than relative addresses is left as it is, for LLVM to link when it is loaded."""
    unlinked = Image(data, dict.fromkeys(exports, 0), (), is_linked=False)
    if data[:6] != b"\x7fELF\x02\x01" or struct.unpack_from("<H", data, 18)[0] != _X86_64:
        return unlinked
    (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * n)) for n in range(count)]

    def content(section: _Section) -> bytes:
        return data[section.offset : section.offset + section.size]

    code = bytearray()
    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _WRITABLE:
            return unlinked
        if section.flags & _ALLOCATED and section.kind == _PROGRAM_BITS:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += content(section)

    symbol_table = next(section for section in sections if section.kind == _SYMBOL_TABLE)
    strings = content(sections[symbol_table.link])
    symbols = [
        (strings[name : strings.index(0, name)].decode(), starts[home] + value if home in starts else None)
        for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbol_table))
    ]
    stubs: dict[str, int] = {}
    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                name, target = symbols[symbol]
                if kind not in _RELATIVE and (kind not in _THROUGH_TABLE or target is not None):
                    return unlinked
                if target is None:
                    if name not in stubs:
                        stubs[name] = len(code)
                        code += _STUB
                    target = stubs[name] + 8 * (kind in _THROUGH_TABLE)
                place = starts[section.info] + offset
                struct.pack_into("<i", code, place, target + addend - place)
    offsets = {name: offset for name, offset in symbols if name in exports and offset is not None}
    return Image(bytes(code), offsets, tuple((name, stub + 8) for name, stub in stubs.items()))
