"""Proves that no program can tell where ka copied an array that NumPy would share. See Note [Small arrays].

A copy shows only if one side is written and the other is then read. Where that may happen the kernel is traced again,
with those arrays chosen by reference. If even that needs a copy, and its loop cannot be unrolled, it is refused.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from ka.compiler.frontend.context import Restart, Trace
from ka.compiler.frontend.storage import AliasEvent, Copying, Made, MadeTable, SmallMemory
from ka.errors import CompileError
from ka.ir import Memory, Scope
from ka.location import Location

_Facts: TypeAlias = dict[int, frozenset[tuple[int, Copying]]]  # by `id`, as tables have no hash
_NONE: frozenset[tuple[int, Copying]] = frozenset()


def check(t: Trace) -> None:
    if not t.has_copies:
        return
    flow = _AliasFlow(t)
    flow.run(t.uses)
    before = len(t.hints.by_reference), len(t.hints.writable)
    for copying in flow.visible:
        t.hints.by_reference |= {root.site for root in flow.members[copying] if isinstance(root, Made)}
    t.hints.writable |= flow.written_tables
    if before != (len(t.hints.by_reference), len(t.hints.writable)):
        raise Restart
    if loops := {copying.loop for copying in flow.visible if copying.loop} - t.hints.unrolled:
        t.hints.unrolled |= loops  # which only those with a few constant trips heed
        raise Restart
    for copying, location in flow.visible.items():
        raise CompileError(copying.problem, location)
    t.kernel.copies += [(*pair, location) for pair, location in flow.apart.items()]


class _AliasFlow:
    def __init__(self, t: Trace) -> None:
        self.written = t.kernel.written()
        self.roots: dict[int, Any] = {}
        self.pairs: dict[tuple[Memory, Memory], tuple[Memory, Memory]] = {}
        self.members: dict[Copying, list[Any]] = {}
        self.twins: _Facts = {}  # what NumPy may hold to be the same array, and the copy that parted the two
        self.missed: _Facts = {}  # the arrays that were written since, and that copy
        self.visible: dict[Copying, Location | None] = {}
        self.written_tables: set[Location | None] = set()
        self.apart: dict[tuple[Memory, Memory], Location | None] = {}  # arguments that must not overlap

    def run(self, uses: list[Any]) -> None:
        for use in uses:
            if isinstance(use, list):
                self._loop(use)
            else:
                self.roots[id(use.root)] = use.root
                if use.copying:
                    self.members.setdefault(use.copying, []).append(use.root)
                getattr(self, f"_{use.kind}")(id(use.root), use)

    def _loop(self, body: list[Any]) -> None:
        while True:
            entry = dict(self.twins), dict(self.missed)
            self.run(body)
            for facts, old in zip((self.twins, self.missed), entry):
                facts.update({key: found | facts.get(key, _NONE) for key, found in old.items()})
            if (self.twins, self.missed) == entry:
                return

    def _new(self, key: int, use: AliasEvent) -> None:
        self.missed.pop(key, None)
        for twin, _ in self.twins.pop(key, _NONE):
            self.twins[twin] = frozenset(fact for fact in self.twins.get(twin, _NONE) if fact[0] != key)

    def _inherit(self, key: int, source: int, twins: frozenset[tuple[int, Copying]]) -> None:
        for twin, copying in twins:
            if twin != key:
                self.twins[key] = self.twins.get(key, _NONE) | {(twin, copying)}
                self.twins[twin] = self.twins.get(twin, _NONE) | {(key, copying)}
        if source in self.missed:
            self.missed[key] = self.missed.get(key, _NONE) | self.missed[source]

    def _take(self, key: int, use: AliasEvent) -> None:
        assert use.copying
        self._inherit(id(use.copying), key, self.twins.get(key, _NONE) | {(key, use.copying)})

    def _give(self, key: int, use: AliasEvent) -> None:
        self._inherit(key, id(use.copying), self.twins.get(id(use.copying), _NONE))
        self._new(id(use.copying), use)

    def _miss(self, key: int, writer: int) -> None:
        for twin, copying in self.twins.get(key, _NONE):
            self.missed[twin] = self.missed.get(twin, _NONE) | {(writer, copying)}

    def _write(self, key: int, use: AliasEvent) -> None:
        self._miss(key, key)
        if isinstance(use.root, SmallMemory):
            for twin, copying in self.twins.get(key, _NONE):
                root = self.roots.get(twin)
                if isinstance(root, MadeTable):
                    self.written_tables.add(root.site)
                elif not isinstance(root, SmallMemory | None):  # whose reads are not in the log
                    self.visible.setdefault(copying, use.location)
        elif use.root.scope is Scope.GLOBAL:
            for other in self._shared_twins():
                if other is not use.root and other.scope is Scope.GLOBAL:
                    pair = self.pairs.setdefault((use.root, other), (use.root, other))  # which matters if they overlap
                    self.roots[id(pair)] = pair
                    self._miss(id(other), id(pair))

    def _shared_twins(self) -> list[Memory]:
        roots = [self.roots.get(key) for key in self.twins]
        return [root for root in roots if isinstance(root, Memory) and root.scope is not Scope.PRIVATE]

    def _wait(self, key: int, use: AliasEvent) -> None:
        """From here on the item may see what others wrote."""
        for root in self._shared_twins():
            if root in self.written:
                self._miss(id(root), id(root))

    def _read(self, key: int, use: AliasEvent) -> None:
        for writer, copying in self.missed.get(key, _NONE):
            if isinstance(pair := self.roots[writer], tuple):
                self.apart.setdefault(pair, use.location)
            else:
                self.visible.setdefault(copying, use.location)
