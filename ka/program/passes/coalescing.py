"""Gives a temporary and its copy one buffer, if one of them is done with before the other is next written."""

from __future__ import annotations

import math
from bisect import bisect
from collections import defaultdict
from dataclasses import replace

from ka.program.arena import views_of
from ka.program.passes.buffers import seen, with_homes
from ka.program.record import CopyEntry, ProgramBuffer, Record


def coalesce(record: Record) -> Record:
    visible = seen(record)
    first, last = dict[ProgramBuffer, int](), dict[ProgramBuffer, int]()
    writes: defaultdict[ProgramBuffer, list[int]] = defaultdict(list)
    for at, entry in enumerate(record.entries):
        for view in views_of(entry):
            first.setdefault(view.buffer, at)
            last[view.buffer] = at
        for view in entry.writes:
            writes[view.buffer].append(at)

    def outlives(buffer: ProgramBuffer, other: ProgramBuffer, at: int) -> bool:
        """Whether it is still used when the other is next written."""
        n = bisect(writes[other], at)
        return last[buffer] >= (writes[other][n] if n < len(writes[other]) else math.inf)

    homes: dict[ProgramBuffer, tuple[ProgramBuffer, int]] = {}
    entries = []
    for at, entry in enumerate(record.entries):
        entry = with_homes(entry, homes)
        if type(entry) is CopyEntry and entry.target[1:] == entry.source[1:]:
            copy, source = entry.target.buffer, entry.source.buffer
            if (
                first[copy] == at
                and entry.target.shape == (copy.nbytes,) == (source.nbytes,)
                and visible.isdisjoint((copy, source))
                and not (outlives(copy, source, at) or outlives(source, copy, at))
            ):
                homes[copy], last[source] = (source, 0), max(last[copy], last[source])
                if writes[copy][-1] > at:  # then the source has no later writes
                    writes[source] = writes[copy]
                continue
        entries.append(entry)
    return replace(record, entries=entries)
