"""Checks that the first two calls of a jitted function did the same work."""

from __future__ import annotations

import gc
import re
from collections.abc import Hashable, Iterator
from typing import Any

from ka.errors import LaunchError
from ka.ir.printer import show
from ka.location import Location
from ka.program.numbers import fingerprint
from ka.program.record import BufferView, Entry, LaunchEntry, ProgramBuffer
from ka.program.segments import ArrayRecipe, HostStep, Program, Work, views_of


class _Names:
    """What identifies work in either recording. If a cache was filled, only the arguments' buffers are told apart."""

    def __init__(self, work: Work, has_cache: bool) -> None:
        self._has_cache = has_cache
        self.buffers: dict[ProgramBuffer, Hashable] = {buffer: ("argument", n) for buffer, n, _ in work.sources}
        if not has_cache:
            self.buffers |= _kept(work)
        self._given = len(self.buffers)

    def of_buffer(self, buffer: ProgramBuffer) -> Hashable:
        return self.buffers.setdefault(buffer, len(self.buffers) - self._given)

    def of_value(self, value: Any) -> Hashable:
        if type(value) is ArrayRecipe:
            value = value.view
        if type(value) is not BufferView:
            return fingerprint(value)
        if self._has_cache and value.buffer not in self.buffers:
            return value.shape, value.dtype
        return self.of_buffer(value.buffer), *value[1:]

    def of_entry(self, entry: Entry | HostStep) -> Hashable:
        if isinstance(entry, HostStep):
            return entry.location, *map(self.of_value, entry.given)
        views = map(self.of_value, views_of(entry))
        if isinstance(entry, LaunchEntry):
            return _code(entry), entry.ranges, entry.workgroup, *views, *map(fingerprint, entry.scalars)
        return type(entry), *views


def _code(entry: LaunchEntry) -> str:
    """Code for any layout suits a last axis of one element, so like launches may have different overloads."""
    overload = entry.overload
    if overload.routine or not any(0 in view.shape or view.shape[-1:] == (1,) for view in entry.views):
        return overload.digest

    def without_strides() -> str:
        numbers: dict[str, str] = {}
        text = re.sub(r"(?m)^(  global .*) strides \(.*?\)", r"\1", show(overload.kernel, exact=True))
        return re.sub(r"%\d+", lambda match: numbers.setdefault(match[0], f"%{len(numbers)}"), text)

    return overload.remembered("without strides", without_strides)


def beginning(work: Work, stage: int) -> tuple[list[Hashable], dict[ProgramBuffer, Hashable]]:
    """The names of its work up to and with the host step that starts this stage, and of the buffers in that."""
    names, found = _Names(work, False), list[Hashable]()
    for entry in work.entries:
        found.append(names.of_entry(entry))
        if isinstance(entry, HostStep):
            for buffer in entry.bound:
                names.of_buffer(buffer)
            if not (stage := stage - 1):
                break
    return found, names.buffers


def _kept(work: Work) -> dict[ProgramBuffer, Hashable]:
    """A constant is known by its contents, and other fixed memory by its allocation."""
    memory = work.memory
    return {buffer: memory.digests.get(buffer) or ("fixed", kept.stamp) for buffer, kept in memory.fixed.items()}


def _differences(first: Work, second: Work) -> Iterator[Location | None]:
    known = {*_kept(first).values()}
    novel = {buffer for buffer, name in _kept(second).items() if name not in known}
    cached = {buffer for buffer in novel if first.memory.began < second.memory.fixed[buffer].stamp < first.memory.ended}
    novel -= cached
    old, new = _Names(first, bool(cached)), _Names(second, bool(cached))
    before = map(old.of_entry, first.entries)
    for n, entry in enumerate(second.entries):
        name = new.of_entry(entry)
        is_alike = name in before if cached else name == next(before, None)  # `in` skips the work that filled a cache
        if not is_alike or (novel and any(view.buffer in novel for view in views_of(entry))):
            yield second.line(n)
    if not cached and len(first.entries) > len(second.entries):
        yield first.line(len(second.entries))
    seen = [
        {names.of_value(each) for each in work.seen if type(each) is ArrayRecipe}
        for names, work in ((old, first), (new, second))
    ]
    if not seen[1] <= seen[0]:
        yield None


def check_same(first: Program, second: Program) -> None:
    """The first may also have filled caches with arrays that the second only uses."""
    if not (first.is_replayable and second.is_replayable):
        return
    for owner, location in second.work.memory.adopted:
        if owner() is not None:
            gc.collect()
        if owner() is not None:
            raise LaunchError(
                "this writes a NumPy array that outlasts the jitted function, and that ka.jit did not find among its "
                "arguments or globals. Pass it as an argument, or write it in a function marked with ka.eager.",
                location,
            )
    for location in _differences(first.work, second.work):
        raise LaunchError(
            "this did different work in the first two calls of the jitted function, for no reason in their "
            "arguments. It may depend on np.random, the time, or state that ka.jit cannot see. Pass that value as "
            "an argument, draw it with ka.array.random, or get it from a function marked with ka.eager.",
            location,
        )
