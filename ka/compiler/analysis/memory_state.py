"""Tells when a load must give what an earlier load or store at the same indices did."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import count

from ka.ir import Kernel, Memory, Op, Scope, Value
from ka.ir.ops import COLLECTIVES

SYNCHRONISING = COLLECTIVES | {"atomic", "fence"}  # after these, an item may see what others wrote


class MemoryState:
    """Numbers the successive contents of each set of overlapping arrays, during a walk in program order."""

    def __init__(self, kernel: Kernel) -> None:
        self._leader = {kernel.arrays[n]: kernel.arrays[members[0]] for members in kernel.overlaps for n in members}
        self._written: set[Memory] = set()
        self.has_collectives = False
        for op in kernel.body.walk():
            if op.memory is None:
                self.has_collectives |= op.name in COLLECTIVES
            elif op.name != "load":
                self._written.add(self._leader.get(op.memory, op.memory))
        self._clock = count(1)
        self.versions: dict[Memory | None, int] = {}  # None stands for all that other items can write

    def is_constant(self, memory: Memory) -> bool:
        return self._leader.get(memory, memory) not in self._written

    def key(self, memory: Memory, indices: Sequence[Value]) -> Hashable:
        """Equal for two accesses only if the element is the same and has not changed between them."""
        leader = self._leader.get(memory, memory)
        if leader not in self._written:
            return (memory, *indices)
        others = 0 if memory.scope is Scope.PRIVATE else self.versions.get(None, 0)
        return (memory, *indices, self.versions.get(leader, 0), others)

    def record(self, op: Op) -> None:
        if op.name in SYNCHRONISING:
            self.versions[None] = next(self._clock)
        if op.memory and op.name != "load":
            self.versions[self._leader.get(op.memory, op.memory)] = next(self._clock)

    def join(self, other: dict[Memory | None, int]) -> None:
        """Control may also have come by a path that ended with the versions `other`."""
        for memory, _ in self.versions.items() ^ other.items():
            self.versions[memory] = next(self._clock)
