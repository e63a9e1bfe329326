"""Which of a record's buffers the passes may not rename, and the renaming of the others."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record

_EDITABLE = (LaunchEntry, CopyEntry, FillEntry)


def is_editable(entry: Entry) -> bool:
    """Any other entry may do anything to the buffers that are `seen`."""
    return type(entry) in _EDITABLE


def seen(record: Record) -> set[ProgramBuffer]:
    """Those that the caller sees, at the end or at a fault, and those that Python sees on the way."""
    others = [entry for entry in record.entries if not is_editable(entry)]
    return {*record.inputs, *record.outputs, *(view.buffer for each in others for view in (*each.reads, *each.writes))}


def with_homes(entry: Entry, homes: Mapping[ProgramBuffer, tuple[ProgramBuffer, int]]) -> Entry:
    """With each view of those buffers in another, and so many bytes further on."""

    def at_home(view: BufferView) -> BufferView:
        return moved(view, *homes[view.buffer]) if view.buffer in homes else view

    if type(entry) is LaunchEntry and not homes.keys().isdisjoint([view.buffer for view in entry.views]):
        return LaunchEntry(entry.overload, entry.ranges, [*map(at_home, entry.views)], entry.scalars, entry.workgroup)
    if type(entry) is CopyEntry:
        return CopyEntry(at_home(entry.target), at_home(entry.source))
    return FillEntry(at_home(entry.target)) if type(entry) is FillEntry else entry


def moved(view: BufferView, buffer: ProgramBuffer, shift: int = 0) -> BufferView:
    return BufferView(buffer, view.offset + shift, *view[2:])


def temporary_like(buffer: ProgramBuffer, nbytes: int) -> ProgramBuffer:
    new = copy.copy(buffer)
    new.nbytes = nbytes
    return new
