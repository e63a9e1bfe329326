"""The order of the passes over a record."""

from __future__ import annotations

from ka.program.record import Record


def optimise(record: Record) -> Record:
    """A record with the same inputs, outputs, faults and printing. The given one is left as it is."""
    return record
