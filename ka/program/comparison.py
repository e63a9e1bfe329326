"""Checks that the first two calls of a jitted function did the same work."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from ka.errors import LaunchError
from ka.location import Location
from ka.program.numbers import fingerprint
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer
from ka.program.segments import ArrayRecipe, HostStep, Program, Work, views_of


class _Names:
    """What identifies a buffer in either recording."""

    def __init__(self, work: Work, cached: set[int]) -> None:
        self._memory, self._cached = work.memory, cached
        self._stamps = {buffer: stamp for stamp, buffer in work.memory.own.items()}
        self._names: dict[ProgramBuffer, Hashable] = {buffer: ("argument", n) for buffer, n, _ in work.sources}

    def _of_buffer(self, buffer: ProgramBuffer) -> Hashable:
        memory = self._memory
        if buffer in memory.digests:
            return memory.digests[buffer]
        stamp = memory.fixed[buffer].stamp if buffer in memory.fixed else self._stamps.get(buffer)
        if buffer in memory.fixed or stamp in self._cached:
            return "fixed", stamp
        # A first call that fills a cache makes other temporaries, so that these cannot be counted.
        return self._names.get(buffer) if self._cached else self._names.setdefault(buffer, len(self._names))

    def of_value(self, value: Any) -> Hashable:
        if type(value) is ArrayRecipe:
            value = value.view
        return (self._of_buffer(value.buffer), *value[1:]) if type(value) is BufferView else fingerprint(value)

    def of_entry(self, entry: Entry | HostStep) -> Hashable:
        if isinstance(entry, HostStep):
            return entry.location, *map(self.of_value, entry.given)
        views = map(self.of_value, views_of(entry))
        if isinstance(entry, LaunchEntry):
            return entry.overload.digest, entry.ranges, entry.workgroup, *views, *map(fingerprint, entry.scalars)
        return type(entry), *views


def _differences(first: Work, second: Work) -> Iterator[Location | None]:
    cached = {allocation.stamp for allocation in second.memory.fixed.values()} & first.memory.own.keys()
    old, new = _Names(first, cached), _Names(second, cached)
    before = map(old.of_entry, first.entries)
    for n, name in enumerate(map(new.of_entry, second.entries)):
        if not (name in before if cached else name == next(before, None)):  # `in` skips the work that filled a cache
            yield second.lines[n]()
    if not cached and len(first.entries) > len(second.entries):
        yield first.lines[len(second.entries)]()
    seen = [new.of_value(each) for each in second.seen if type(each) is ArrayRecipe]
    if not {*seen} <= {old.of_value(each) for each in first.seen if type(each) is ArrayRecipe}:
        yield None


def check_same(first: Program, second: Program) -> None:
    """The first may also have filled caches with arrays that the second only uses."""
    if first.is_replayable and second.is_replayable:
        for location in _differences(first.work, second.work):
            raise LaunchError(
                "this did different work in the first two calls of the jitted function, for no reason in their "
                "arguments. It may depend on np.random, the time, or state that ka.jit cannot see. Pass that value as "
                "an argument, draw it with ka.array.random, or get it from a function marked with ka.eager.",
                location,
            )
