"""Drops a repeated packing of an unchanged array, as when a weight is transposed in each step of a loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ka.program.effects import Effects, effects
from ka.program.passes.buffers import is_editable, seen, with_homes
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer, Record

_REACH = 64  # entries since it was last wanted, which bounds how much longer a buffer lives


def drop_repeats(record: Record) -> Record:
    visible = seen(record)
    writers = Counter(use.view.buffer for entry in record.entries for use in effects(entry).uses if use.writes)
    versions: Counter[ProgramBuffer] = Counter()
    made: dict[Hashable, tuple[ProgramBuffer, int]] = {}
    homes: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}
    entries: list[Entry] = []
    for entry in record.entries:
        entry = with_homes(entry, homes)
        if not is_editable(entry):  # it may change what it does not name
            made.clear()
        done = effects(entry)
        if isinstance(entry, LaunchEntry) and not entry.scalars and (pair := _packing(done)):
            (target, source), buffer = pair, pair[0].buffer
            if buffer not in visible and writers[buffer] == 1:
                launch = entry.overload, entry.ranges, entry.workgroup
                key = launch, buffer.nbytes, target[1:], source, versions[source.buffer]
                earlier, wanted = made.get(key, (buffer, len(entries)))
                home = earlier if len(entries) - wanted <= _REACH else buffer
                made[key] = home, len(entries)
                if home is not buffer:
                    homes[buffer] = home, 0
                    continue
        versions.update([use.view.buffer for use in done.uses if use.writes])
        entries.append(entry)
    return replace(record, entries=entries) if homes else record


def _packing(done: Effects) -> tuple[BufferView, BufferView] | None:
    """The target and the source, if a launch only fills one view from one that lies in another order."""
    if done.reports or len(done.uses) != 2:
        return None
    source, target = sorted(done.uses, key=lambda use: use.writes)
    is_packing = target.writes and not (target.reads or source.writes) and target.view.strides != source.view.strides
    return (target.view, source.view) if is_packing and all(source.view.strides) else None
