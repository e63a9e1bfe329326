"""Reads the 64-bit, little-endian object files that LLVM emits: Mach-O for macOS, and ELF for all else."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ka.errors import BackendError

_ELF, _MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"
_ELF_SYMBOLS = _MACH_O_SYMBOLS = 2  # SHT_SYMTAB and LC_SYMTAB
_UNDEFINED_EXTERNAL = 1  # N_UNDF | N_EXT


class ElfSection(NamedTuple):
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

    def content(self, data: bytes) -> bytes:
        return data[self.offset : self.offset + self.size]


def elf_sections(data: bytes) -> list[ElfSection]:
    (table,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    return [ElfSection(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * n)) for n in range(count)]


def elf_symbols(data: bytes, sections: list[ElfSection]) -> Iterator[tuple[str, int, int]]:
    """The name of each, its section or else 0, and its offset there."""
    table = next(section for section in sections if section.kind == _ELF_SYMBOLS)
    for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", table.content(data)):
        yield _string(data, sections[table.link].offset + name), home, value


def undefined_symbols(data: bytes) -> list[str]:
    """By their names in C. They include functions that LLVM calls of its own accord."""
    if data.startswith(_ELF):
        names = [name for name, home, _ in elf_symbols(data, elf_sections(data)) if not home]
        return [name for name in names if name not in ("", "_GLOBAL_OFFSET_TABLE_")]
    if data.startswith(_MACH_O):
        return [name.removeprefix("_") for name, kind in _mach_o_symbols(data) if kind == _UNDEFINED_EXTERNAL]
    raise BackendError("ka makes machine code only for 64-bit, little-endian processors. Use another backend.")


def _mach_o_symbols(data: bytes) -> Iterator[tuple[str, int]]:
    (commands,), at = struct.unpack_from("<I", data, 16), 32
    for _ in range(commands):
        command, size = struct.unpack_from("<II", data, at)
        if command == _MACH_O_SYMBOLS:
            table, count, strings = struct.unpack_from("<III", data, at + 8)
            for name, kind in struct.iter_unpack("<IB11x", data[table : table + 16 * count]):
                yield _string(data, strings + name), kind
        at += size


def _string(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()
