"""A record as text."""

from __future__ import annotations

from ka.program.record import Record


def show(record: Record) -> str:
    return "\n".join(type(entry).__name__ for entry in record.entries)
