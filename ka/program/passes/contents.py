"""What is known of the buffers' contents at one point of a record."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ka.ir import Const, Param, const
from ka.memory.geometry import is_nested
from ka.program.effects import Effects, Use
from ka.program.passes.buffers import moved
from ka.program.passes.editing import ZEROS, Contents, Uniform
from ka.program.record import BufferView, CopyEntry, Entry, FillEntry, LaunchEntry, ProgramBuffer
from ka.program.regions import Region, contains, meets, row

_MAX_FACTS = 16  # about one buffer, which keeps the passes linear


@dataclass(eq=False, slots=True)
class Fact:
    """The bytes of `region`, which `view` wrote, are uniform or else those of the `source` that it copied."""

    view: BufferView
    region: Region
    source: Use | Uniform
    holds: bool = True


def copies_in(entry: Entry, done: Effects) -> list[tuple[Use, Use]]:
    """The target and the source of each whole view that the entry copies from one that it leaves alone."""
    if not isinstance(entry, LaunchEntry):
        return [(done.uses[0], done.uses[1])] if isinstance(entry, CopyEntry) else []
    found = []
    for target in done.uses:
        if target.footprint.copied and target.covers == target.whole and is_distinct(target.view):
            source = done.uses[entry.overload.prepared().arrays.index(target.footprint.copied)]
            others = [use for use in done.uses if use.writes and use is not target]
            if source.view.buffer is not target.view.buffer and source.view[2::2] == target.view[2::2]:  # shape, dtype
                if not any(clashes(use, source) or clashes(use, target) for use in others):
                    found.append((target, source))
    return found


def copy_in(entry: Entry, done: Effects) -> tuple[Use, Use] | None:
    """Likewise, if one copy is all that it does."""
    return next(iter(copies_in(entry, done)), None) if len(done.uses) == 2 else None


def is_distinct(view: BufferView) -> bool:
    """Whether no two of its elements share a byte."""
    return is_nested(view.shape, view.strides, view.dtype.itemsize)


def is_bytewise(target: Use, source: Use) -> bool:
    return not target.whole.axes and target.view.strides == source.view.strides


class Known:
    def __init__(self, seen: set[ProgramBuffer]) -> None:
        self._seen = seen
        self._about: defaultdict[ProgramBuffer, list[Fact]] = defaultdict(list)
        self._copies: defaultdict[ProgramBuffer, list[Fact]] = defaultdict(list)  # by source

    def is_copied(self, buffer: ProgramBuffer) -> bool:
        return any(fact.holds for fact in self._copies.get(buffer, ()))

    def find(self, use: Use) -> tuple[Contents, Region] | None:
        """What it will read, and all the bytes that are known with those."""
        view = use.view
        for fact in self._about.get(view.buffer, ()):
            if not (fact.holds and contains(fact.region, use.region)):
                continue
            source, size = fact.source, view.dtype.itemsize
            if isinstance(source, Uniform):
                if source is ZEROS or (view.dtype == fact.view.dtype and (view.offset - fact.view.offset) % size == 0):
                    return source, fact.region
            elif view == fact.view:
                return source.view, fact.region
            elif not fact.region.axes and fact.view.strides == source.view.strides:
                shift = source.view.offset - fact.view.offset
                if shift % size == 0 and contains(fact.region, use.whole):
                    return moved(view, source.view.buffer, shift), fact.region
        return None

    def forget_seen(self) -> None:
        for buffer in (self._about.keys() & self._seen) | (self._copies.keys() & self._seen):
            for fact in (*self._about.pop(buffer, ()), *self._copies.pop(buffer, ())):
                fact.holds = False

    def follow(self, entry: Entry, done: Effects) -> None:
        written = [use for use in done.uses if use.writes]
        for use in written:
            self._overwrite(use.view.buffer, use.region)
        if isinstance(entry, FillEntry):
            _add(self._about[entry.target.buffer], Fact(entry.target, written[0].region, ZEROS))
        for target, source in copies_in(entry, done):
            if self._is_worth_forwarding(target, source):
                fact = Fact(target.view, target.whole, source)
                _add(self._about[target.view.buffer], fact)
                _add(self._copies[source.view.buffer], fact)
        if isinstance(entry, LaunchEntry):
            for use in written:
                if use.covers and (uniform := _uniform(entry, use)) and is_distinct(use.view):
                    if not any(other is not use and clashes(other, use) for other in written):
                        _add(self._about[use.view.buffer], Fact(use.view, use.covers, uniform))

    def _is_worth_forwarding(self, target: Use, source: Use) -> bool:
        """Not if that would keep more memory in use, or undo the packing of a transposed array."""
        size = target.view.dtype.itemsize
        if target.view.strides[-1:] == (size,) and source.view.strides[-1] not in (0, size):
            return False
        if target.view.buffer in self._seen and 2 * _span(target.whole) < target.view.buffer.nbytes:
            return False
        return source.view.buffer in self._seen or 2 * _span(target.whole) >= source.view.buffer.nbytes

    def _overwrite(self, buffer: ProgramBuffer, region: Region) -> None:
        if not (self._about.get(buffer) or self._copies.get(buffer)):
            return
        for fact in self._copies.get(buffer, ()):
            if fact.holds and isinstance(fact.source, Use) and meets(fact.source.whole, region):
                fact.holds = False
        facts = self._about.get(buffer, [])
        for fact in facts[:]:
            if fact.holds and meets(fact.region, region):
                fact.holds = False
                if fact.source is ZEROS and not fact.region.axes:  # the rows of a shadow are added to one by one
                    for start, stop in ((fact.region.start, region.start), (region.stop, fact.region.stop)):
                        if start < stop:
                            _add(facts, Fact(fact.view, row(start, stop), ZEROS))
        for each in (facts, self._copies.get(buffer, [])):
            each[:] = [fact for fact in each if fact.holds]


def clashes(a: Use, b: Use) -> bool:
    return a.view.buffer is b.view.buffer and meets(a.whole, b.whole)


def _span(region: Region) -> int:
    return region.stop - region.start


def _add(facts: list[Fact], fact: Fact) -> None:
    facts[:] = [*[each for each in facts if each.holds], fact]
    if len(facts) > _MAX_FACTS:
        facts.pop(0).holds = False


def _uniform(entry: LaunchEntry, use: Use) -> Uniform | None:
    value = use.footprint.stored
    is_sum = False  # of a number and zero, as a seed is
    if value and value.op and value.op.name == "add" and value.op.args[1] is const(0, value.type):
        value, is_sum = value.op.args[0], True
    if isinstance(value, Const):
        number = value.value
    elif isinstance(value, Param) and value in (scalars := entry.overload.prepared().scalars):
        number = entry.scalars[scalars.index(value)]
    else:
        return None
    if use.view.dtype.kind == "c" or (is_sum and (type(number) not in (int, float) or not number)):  # -0.0 would change
        return None
    return ZEROS if str(number) in ("0", "0.0", "False") else Uniform(number)
