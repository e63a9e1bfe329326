"""Faults and prints, from the numbers that the device wrote to the text that the user reads.

Each stream owns a zeroed buffer of `REPORT_WORDS` int64 words. A record is the block's tag plus the
site's number (a lowered op's `attr`), then the op's payload. The first item to swap `FAULT_CLAIM` from 0
to 1 writes its record at `FAULT_RECORD`. A print adds its record's length to `PRINT_USED` and, if the
record ends within `PRINT_WORDS`, writes it at `PRINT_RECORDS` plus the old value. Both counters are the low
32 bits of their word, and a print that finds `PRINT_USED` above `PRINT_WORDS` adds nothing.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ka import errors
from ka.dtypes import named
from ka.locks import Lock
from ka.matrices import KernelLinAlgError

if TYPE_CHECKING:
    from ka.ir.sites import Field, IndexSite, Site, Term, TextSite

FAULT_CLAIM, PRINT_USED, FAULT_RECORD = 0, 1, 2
MAX_PAYLOAD = 253
PRINT_RECORDS = FAULT_RECORD + 1 + MAX_PAYLOAD
PRINT_WORDS = 1 << 20
REPORT_WORDS = PRINT_RECORDS + PRINT_WORDS
_SITE_BITS = 24


class LoweredSite(NamedTuple):
    """A fault's payload ends with the item's global id. Integers are extended to a word; floats keep their bits."""

    site: Site
    words: int


class SiteTable(NamedTuple):
    kernel: str
    rank: int
    sites: tuple[LoweredSite, ...]


# Kept for good, as a report can outlive its kernel. Equal tables share an entry, so redefining costs nothing.
_tables: list[SiteTable] = []
_tags: dict[SiteTable, int] = {}
_lock = Lock()


def register(table: SiteTable) -> int:
    """The tag for the blocks of a kernel with these sites."""
    with _lock:
        if table not in _tags:
            _tables.append(table)
            _tags[table] = len(_tables) << _SITE_BITS
        return _tags[table]


class Reports(NamedTuple):
    text: str
    fault: errors.Error | None

    def deliver(self) -> None:
        sys.stdout.write(self.text)
        if self.fault:
            raise self.fault


def decode(buffer: np.ndarray[Any, Any]) -> Reports:
    """Read a buffer, or a copy of the part that was used. The caller then zeroes that part."""
    used = int(buffer[PRINT_USED])
    records = buffer[PRINT_RECORDS : PRINT_RECORDS + min(used, PRINT_WORDS)].tolist()
    texts, at = [], 0
    while at < len(records) and records[at]:
        site, words = _site(records[at])[1]
        texts.append(_text(site, records[at + 1 : at + 1 + words]))  # type: ignore[arg-type]
        at += 1 + words
    if used > PRINT_WORDS:
        texts.append("ka: later prints were dropped, as the buffer is full. Print less, or synchronize more often.\n")
    fault = _fault(buffer[FAULT_RECORD:PRINT_RECORDS].tolist()) if buffer[FAULT_CLAIM] else None
    return Reports("".join(texts), fault)


def _site(tag: int) -> tuple[SiteTable, LoweredSite]:
    table = _tables[(tag >> _SITE_BITS) - 1]
    return table, table.sites[tag & ((1 << _SITE_BITS) - 1)]


def _fault(record: list[int]) -> errors.Error:
    from ka.ir.sites import IndexSite

    table, (site, words) = _site(record[0])
    payload = record[1 : 1 + words]
    if isinstance(site, IndexSite):
        return _index_error(table, site, payload)
    where = _where(table, payload)
    kind = KernelLinAlgError if site.kind == "KernelLinAlgError" else getattr(errors, site.kind)
    error: errors.Error = kind(f"{_text(site, payload)} (in {where})", site.location)
    return error


def _shown(numbers: Sequence[int]) -> str:
    return str(numbers[0] if len(numbers) == 1 else tuple(numbers))


def _where(table: SiteTable, words: list[int]) -> str:
    return f"work-item {_shown(words[-table.rank :])} of kernel {table.kernel}"


def _index_error(table: SiteTable, site: IndexSite, payload: list[int]) -> errors.Error:
    def number(term: Term) -> int:
        return term.offset + (0 if term.slot is None else payload[term.slot])

    for access in site.accesses:
        axes = [(number(axis.position), number(axis.extent), number(axis.origin)) for axis in access.subscripts]
        if not all(0 <= index < extent for index, extent, _ in axes):
            break
    written = [i + origin - n * axis.from_end for (i, n, origin), axis in zip(axes, access.subscripts)]
    shape, origins = [extent for _, extent, _ in axes], [origin for _, _, origin in axes]
    where = _where(table, [*map(number, access.item)] or payload)
    return index_error(access.array, written, shape, origins, where, access.location)


def index_error(
    array: str, index: Sequence[int], shape: Sequence[int], origin: Sequence[int], where: str, location: Any
) -> errors.KernelIndexError:
    message = f"index {_shown(index)} is out of bounds for {array} with shape {tuple(shape)}"
    if any(origin):
        message += f" and origin {tuple(origin)}"
    remedy = "Guard the access, or launch over a smaller range."
    if min(index, default=0) < 0 and not any(origin):
        remedy += " Only a negative literal counts from the end."
    return errors.KernelIndexError(f"{message}, in {where}. {remedy}", location)


def _text(site: TextSite, payload: list[int]) -> str:
    return "".join(piece if isinstance(piece, str) else _field(piece, payload) for piece in site.pieces)


def _field(field: Field, payload: list[int]) -> str:
    dtype = named(field.dtype)
    parts = 2 if dtype.kind == "c" else 1
    words = payload[field.slot : field.slot + parts * math.prod(field.shape)]
    number: Any = np.array(words, np.int64).astype(f"u{dtype.itemsize // parts}").view(dtype).reshape(field.shape)[()]
    if field.weak:
        number = number.item()
    if field.as_repr:
        return format(repr(number), field.format)
    return format(number, field.format) if field.format else str(number)
