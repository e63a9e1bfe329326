"""Which of a record's buffers the passes may not rename, and the renaming of the others."""

from __future__ import annotations

import copy
from collections.abc import Callable

from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record

_EDITABLE = (LaunchEntry, CopyEntry, FillEntry)


def is_editable(entry: Entry) -> bool:
    """Any other entry may do anything to the buffers that are `seen`."""
    return type(entry) in _EDITABLE


def seen(record: Record) -> set[ProgramBuffer]:
    """Those that the caller sees, at the end or at a fault, and those that Python sees on the way."""
    others = [entry for entry in record.entries if not is_editable(entry)]
    return {*record.inputs, *record.outputs, *(view.buffer for each in others for view in (*each.reads, *each.writes))}


def with_views(entry: Entry, change: Callable[[BufferView], BufferView]) -> Entry:
    if type(entry) is LaunchEntry:
        return LaunchEntry(entry.overload, entry.ranges, list(map(change, entry.views)), entry.scalars, entry.workgroup)
    if type(entry) is CopyEntry:
        return CopyEntry(change(entry.target), change(entry.source))
    return FillEntry(change(entry.target)) if type(entry) is FillEntry else entry


def moved(view: BufferView, buffer: ProgramBuffer, shift: int = 0) -> BufferView:
    return BufferView(buffer, view.offset + shift, *view[2:])


def temporary_like(buffer: ProgramBuffer, nbytes: int) -> ProgramBuffer:
    new = copy.copy(buffer)
    new.nbytes = nbytes
    return new
