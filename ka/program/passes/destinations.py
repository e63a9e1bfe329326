"""Writes a temporary straight into the input or output to which it is later copied."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import replace

from ka.program.effects import Use, effects
from ka.program.passes.buffers import seen, with_homes
from ka.program.passes.contents import copy_in, is_bytewise
from ka.program.record import ProgramBuffer, Record
from ka.program.regions import row

_ALIGNMENT = 16  # suits any element


def write_to_destinations(record: Record) -> Record:
    visible = seen(record)
    uses: defaultdict[ProgramBuffer, list[int]] = defaultdict(list)
    writes: defaultdict[ProgramBuffer, list[int]] = defaultdict(list)
    reports: list[int] = []
    copies: list[tuple[int, Use, Use]] = []
    for at, entry in enumerate(record.entries):
        done = effects(entry)
        reports += [at] * done.reports
        for use in done.uses:
            uses[use.view.buffer].append(at)
            writes[use.view.buffer] += [at] * use.writes
        if (pair := copy_in(entry, done)) and pair[0].view.buffer in visible and pair[1].view.buffer not in visible:
            copies.append((at, *pair))

    homes: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}
    busy: dict[ProgramBuffer, int] = {}  # the last entry that takes a destination for a temporary
    dropped = set()
    for at, target, source in copies:
        home, temporary, shift = target.view.buffer, source.view.buffer, target.whole.start
        first, last = uses[temporary][0], uses[temporary][-1]
        if (
            is_bytewise(target, source)
            and source.whole == row(0, temporary.nbytes)
            and shift % _ALIGNMENT == 0
            and temporary not in homes
            and first > busy.get(home, -1)
            and not (_any(uses[home], first, at - 1) or _any(reports, first, at))
            and not (_any(writes[home], at + 1, last) or _any(writes[temporary], at + 1, last))
            and not _any(reports, at, last - 1)  # Python may write what it sees
        ):
            homes[temporary], busy[home] = (home, shift), last
            dropped.add(at)

    entries = [with_homes(entry, homes) for at, entry in enumerate(record.entries) if at not in dropped]
    return replace(record, entries=entries)


def _any(ordered: list[int], first: int, last: int) -> bool:
    return bisect_left(ordered, first) < bisect_right(ordered, last)
