"""Drops the launches, copies, fills and stores whose results nobody reads. What may fault or print stays."""

from __future__ import annotations

from dataclasses import replace

from ka.program.effects import Use, effects
from ka.program.passes.buffers import seen
from ka.program.passes.contents import clashes
from ka.program.passes.editing import without_writes
from ka.program.record import Entry, LaunchEntry, ProgramBuffer, Record
from ka.program.regions import Region, contains, meets, row

_MAX_REGIONS = 16  # for one buffer, which keeps the pass linear
_EVERYTHING = row(-(1 << 62), 1 << 62)


def drop_dead_work(record: Record) -> Record:
    liveness = _Liveness(seen(record))
    entries = [kept for entry in reversed(record.entries) if (kept := liveness.visit(entry))]
    return replace(record, entries=entries[::-1])


class _Needs:
    """The bytes of a buffer that later entries may read: those of `read`, but for those of `overwritten`."""

    __slots__ = ("overwritten", "read")

    def __init__(self, read: list[Region]) -> None:
        self.read = read
        self.overwritten: list[Region] = []

    def includes(self, region: Region) -> bool:
        if region not in self.read and not any(meets(each, region) for each in self.read):
            return False
        return not (self.overwritten and any(contains(each, region) for each in self.overwritten))

    def add(self, region: Region) -> None:
        if self.overwritten:
            self.overwritten = [each for each in self.overwritten if not meets(each, region)]
        if region not in self.read and not any(contains(each, region) for each in self.read):
            self.read.append(region)
            if len(self.read) > _MAX_REGIONS:
                self.read = [row(min(each.start for each in self.read), max(each.stop for each in self.read))]

    def remove(self, region: Region) -> None:
        for each in self.overwritten:  # rows that are written one by one make up a whole
            if not (each.axes or region.axes) and each.start <= region.stop and region.start <= each.stop:
                region = row(min(each.start, region.start), max(each.stop, region.stop))
        self.read = [each for each in self.read if not contains(region, each)]
        self.overwritten = [*[each for each in self.overwritten[-_MAX_REGIONS:] if not contains(region, each)], region]


class _Liveness:
    """Goes through a record from its end."""

    def __init__(self, seen: set[ProgramBuffer]) -> None:
        self._seen = seen
        self._of_seen: dict[ProgramBuffer, _Needs] = {}
        self._of_others: dict[ProgramBuffer, _Needs] = {}

    def _needs(self, use: Use) -> _Needs:
        buffer = use.view.buffer
        table = self._of_seen if buffer in self._seen else self._of_others
        if buffer not in table:
            table[buffer] = _Needs([_EVERYTHING] if table is self._of_seen else [])
        return table[buffer]

    def visit(self, entry: Entry) -> Entry | None:
        uses, reports = effects(entry)
        if reports:  # the caller may see the buffers as this leaves them
            self._of_seen = {}
        dead = [n for n, use in enumerate(uses) if use.writes and not self._needs(use).includes(use.region)]
        if not reports and len(dead) == sum(use.writes for use in uses):
            return None
        if isinstance(entry, LaunchEntry) and (unread := [n for n in dead if not _is_reread(uses[n], uses)]):
            entry = without_writes(entry, unread)
            uses = effects(entry).uses
        for use in uses:
            if use.covers and not use.reads:
                self._needs(use).remove(use.covers)
        for use in uses:
            if use.reads:
                self._needs(use).add(use.region)
        return entry


def _is_reread(use: Use, uses: tuple[Use, ...]) -> bool:
    return use.footprint.rereads or any(
        other is not use and other.box is not None and clashes(other, use) for other in uses
    )
