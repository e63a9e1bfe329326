"""Takes the division out of a periodic index that goes round at most once at a launch's own range.

On a host, a load at such a last index becomes a branch between two loads, so that a row's ends keep their vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ka.compiler.analysis.footprints import Wrap
from ka.compiler.passes.simplify import simplify
from ka.ir import Kernel, Op, Rewriter, Value
from ka.launch.overloads import Overload
from ka.program.effects import effects
from ka.program.fusion.derived import derive
from ka.program.record import Entry, LaunchEntry, Record


def unwrap_indices(record: Record) -> Record:
    return replace(record, entries=list(map(_unwrapped, record.entries)))


def _unwrapped(entry: Entry) -> Entry:
    uses, reports = effects(entry)
    wraps = frozenset([wrap for use in uses for wrap in use.footprint.wraps])
    if reports or not wraps or not isinstance(entry, LaunchEntry):
        return entry
    overload = entry.overload

    def make() -> Overload:
        return derive(
            simplify(_Unwrapping(overload.prepared(), wraps, overload.backend.device.is_host).run()), overload
        )

    return replace(entry, overload=overload.remembered(("unwrapped", wraps), make))


class _Unwrapping(Rewriter):
    def __init__(self, source: Kernel, wraps: frozenset[Wrap], branches: bool) -> None:
        super().__init__(source)
        self._wraps, self._branches = {wrap.op: wrap for wrap in wraps}, branches
        self._choices: dict[Value, tuple[Value, Value, Value]] = {}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "check":  # none fails, but that would be harder to see afterwards
            return ()
        if wrap := self._wraps.get(op):
            index, period = args
            index = self.op("sub", index, period) if wrap.laps else index
            if wrap.is_below:
                choice = self.op("lt", index, 0), self.op("add", index, period), index
            else:
                choice = self.op("lt", index, period), index, self.op("sub", index, period)
            self._choices[op.result] = choice
            return [self.select(*choice)]
        if self._branches and op.name == "load" and args and op.args[-1] in self._choices:
            condition, first, second = self._choices[op.args[-1]]
            return self.if_(
                condition, lambda: self.copy(op, [*args[:-1], first]), lambda: self.copy(op, [*args[:-1], second])
            )
        return self.copy(op, args)
