"""Decides how each array under float atomics is made repeatable, and refuses the rest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.slices import Slice
from ka.errors import LaunchError
from ka.ir import F32, Const, Kernel, Memory, Op, Scope, Type
from ka.ir.hints import unwidened
from ka.ir.ops import LOOPS, WRITES


class Unrepeatable(LaunchError):
    """Deterministic mode's refusal of a kernel."""


def refuse(op: Op, problem: str, remedy: str) -> NoReturn:
    raise Unrepeatable(f"deterministic mode cannot make this atomic repeatable, as {problem}. {remedy}.", op.location)


def float_atomics(kernel: Kernel) -> list[Op]:
    return [op for op in kernel.body.walk() if op.name == "atomic" and op.array.type.is_float]


class AddSurvey:
    """Of a prepared kernel. On a host, one thread runs all of a group, so its local memory needs nothing."""

    def __init__(self, kernel: Kernel, is_derivative: bool, is_host: bool, orders_adds: bool) -> None:
        self.kernel, self._accesses, self._is_derivative = kernel, Accesses(kernel), is_derivative
        self._order = {op: n for n, op in enumerate(kernel.body.walk())}
        self._earliest = dict(self._order)  # of the ops that may run after each: the start of its outermost loop
        for loop in [op for op in self._order if op.name in LOOPS][::-1]:
            self._earliest.update(dict.fromkeys(loop.walk(), self._order[loop]))
        scopes = (Scope.GLOBAL,) if is_host else (Scope.GLOBAL, Scope.LOCAL)
        self.atomics = [op for op in float_atomics(kernel) if op.array.scope in scopes]
        self.owned: set[Memory] = set()
        self.elected: list[Memory] = []
        self.fixed: dict[Memory, Type] = {}  # each with the type that holds its shares
        self.binned: dict[Memory, Type] = {}
        for memory in dict.fromkeys(op.array for op in self.atomics):
            self._classify(memory)
        self.ordered: list[Memory] = []  # those that are left to the device
        only_adds = all(self._accesses.reduction(memory) == "add" and not memory.type.is_half for memory in self.fixed)
        if orders_adds and only_adds and not (self.binned or self.elected):
            self.ordered, self.fixed = list(self.fixed), {}

    def is_used(self, op: Op) -> bool:
        return not self._accesses.used.isdisjoint(op.results)

    def _on(self, memory: Memory) -> list[Op]:
        """The accesses through any alias."""
        aliases = dict.fromkeys(self.kernel.aliases(memory))
        return [op for alias in aliases for op in self._accesses.by_array.get(alias, ())]

    def _may_follow(self, later: Iterable[Op], earlier: Iterable[Op]) -> bool:
        return max(map(self._order.__getitem__, later), default=-1) >= min(map(self._earliest.__getitem__, earlier))

    def _is_take(self, op: Op) -> bool:
        """How a derivative reads and clears the adjoint of a store that usually one item makes."""
        return self._is_derivative and op.attr == "exchange" and isinstance(op.args[-1], Const)

    def _classify(self, memory: Memory) -> None:
        if self._accesses.is_owned(memory):
            self.owned.add(memory)
            return
        accesses = self._on(memory)
        atomics = [op for op in accesses if op.name == "atomic" and not self._is_take(op)]
        if self._is_derivative and all(op.attr == "exchange" and not self.is_used(op) for op in atomics):
            return  # all put back the same value
        for op in atomics:
            if op.attr != atomics[0].attr:
                refuse(op, f"{memory.name} takes atomics of several kinds", "Give each kind its own launch")
        first = atomics[0]
        if used := [op for op in atomics if self.is_used(op) or op.attr in ("exchange", "cas")]:
            is_alone = memory.scope is Scope.GLOBAL and atomics == self._accesses.by_array[memory] == accesses
            if not (self._is_derivative and first.attr in ("min", "max") and is_alone) or self._varies(atomics):
                problem = "its result" if self.is_used(used[0]) else "what it leaves"
                refuse(
                    used[0],
                    f"{problem}{', which the derivative needs,' * self._is_derivative} depends on the order of items",
                    "Use ka.atomic_add without its result, a group operation, or a reduction or scan of ka.array",
                )
            self.elected.append(memory)
        elif first.attr == "add":
            self._classify_sum(memory, accesses, atomics)

    def _classify_sum(self, memory: Memory, accesses: Sequence[Op], all_adds: Sequence[Op]) -> None:
        adds = [op for op in all_adds if op.memory is memory]
        if not adds:
            return
        is_narrow = all(unwidened(op.args[-1]).type.size <= 4 for op in adds)
        precision = F32 if is_narrow else memory.type
        is_seen = self._may_follow(set(accesses).difference(all_adds), adds)
        if is_seen and len(set(self.kernel.aliases(memory))) > 1:
            refuse(adds[0], f"{memory.name} overlaps an argument that is used after it", "Pass separate arrays")
        can_wait = memory.scope is Scope.GLOBAL and not is_seen and not self._varies(adds)
        (self.fixed if can_wait else self.binned)[memory] = precision

    def _varies(self, ops: Sequence[Op]) -> bool:
        """Whether what they do may differ from a rehearsal, as it depends on the result of an atomic."""
        sources, loaded = Slice(self.kernel), set[Memory]()
        pending = list(ops)
        while pending:
            sources.add(pending)
            new = {op.array for op in sources.ops if op.memory and op.results and op.result in sources.values} - loaded
            loaded |= new
            pending = [op for memory in new for op in self._on(memory) if op.name in WRITES]
        return any(op.name == "atomic" and op.result in sources.values and not self._is_take(op) for op in sources.ops)

    def reread(self) -> list[tuple[int, ...]]:
        """Sets of overlapping arguments that it may read after writing them. A rehearsal works on copies of those."""
        found: dict[tuple[int, ...], None] = {}
        for memory in self.kernel.arrays:
            accesses = [op for op in self._on(memory) if op.memory not in self.elected]
            writes = [op for op in accesses if op.name in WRITES and not self.is_deferred(op)]
            if writes and self._may_follow(filter(self.is_used, accesses), writes):
                aliases = self.kernel.aliases(memory)
                found[tuple([n for n, each in enumerate(self.kernel.arrays) if each in aliases])] = None
        return list(found)

    def is_deferred(self, op: Op) -> bool:
        return op.memory in self.fixed and op.name == "atomic" and op.attr == "add"

    def first_atomic(self, memory: Memory) -> Op:
        return next(op for op in self.atomics if op.memory is memory)
