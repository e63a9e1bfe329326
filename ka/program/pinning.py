"""A GPU's graph must be told of each launch whose arrays have moved. So a small buffer that many launches use is
copied to or from a temporary, which stays put."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ka.abi.contract import Allocation
from ka.memory.geometry import span
from ka.program.arena import ALIGNMENT, views_of
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer, Record

_MANY_USES = 16  # updating this many launches costs more than a copy
_MAX_BYTES = 4 << 20


def pin_buffers(record: Record) -> Record:
    """Only outputs, and inputs that are not written: the bytes between an input's elements may be another's."""
    if not all(isinstance(entry, LaunchEntry | CopyEntry | FillEntry) for entry in record.entries):
        return record
    uses: dict[ProgramBuffer, list[BufferView]] = defaultdict(list)
    for entry in record.entries:
        for view in views_of(entry):
            uses[view.buffer].append(view)
    written, outputs = {view.buffer for entry in record.entries for view in entry.writes}, set(record.outputs)
    moves: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}  # the temporary, and what is added to offsets
    before: list[Entry] = []
    after: list[Entry] = []
    for buffer in (*record.inputs, *record.outputs):
        if len(uses[buffer]) < _MANY_USES or (buffer in written and buffer not in outputs):
            continue
        spans = [span(view.offset, view.shape, view.strides, view.dtype.itemsize) for view in uses[buffer]]
        low, high = min(low for low, _ in spans), max(high for _, high in spans)
        if high - low <= _MAX_BYTES and all(0 not in view.shape for view in uses[buffer]):
            start = low % ALIGNMENT
            temporary = ProgramBuffer(-1, buffer.backend, Allocation(0, start + high - low, None))
            moves[buffer] = temporary, start - low
            own, pinned = buffer.bytes_at(buffer.address + low, high - low), temporary.bytes_at(start, high - low)
            if buffer in outputs:
                after.append(CopyEntry(own, pinned))
            else:
                before.append(CopyEntry(pinned, own))

    def move(view: BufferView) -> BufferView:
        if view.buffer not in moves:
            return view
        temporary, shift = moves[view.buffer]
        return BufferView(temporary, view.offset + shift, *view[2:])

    if not moves:
        return record
    return replace(record, entries=[*before, *[_with_views(entry, move) for entry in record.entries], *after])


def _with_views(entry: Entry, change: Callable[[BufferView], BufferView]) -> Entry:
    match entry:
        case LaunchEntry():
            return replace(entry, views=list(map(change, entry.views)))
        case CopyEntry(target, source):
            return replace(entry, target=change(target), source=change(source))
        case FillEntry(target):
            return replace(entry, target=change(target))
    return entry
