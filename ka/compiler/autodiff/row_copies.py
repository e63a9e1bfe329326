"""Copies, before a loop, the part of a private array that it reads many times and never writes.

Elimination reads its pivot row once for each row below. The array cannot be filled again, so each of those loads would
be taped. The copy can, from a tape that holds the row once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.affine import Affine
from ka.compiler.analysis.conditions import implied
from ka.compiler.analysis.uniformity import Uniformity
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.autodiff.restoring import Refills
from ka.compiler.autodiff.trip_bounds import most_trips
from ka.ir import Const, Kernel, Memory, Op, Rewriter, Scope, Value, const

_MAX_BYTES = 2048  # of all copies
_MAX_STEP = 1 << 20  # so that no index wraps within a loop that ends
_MAX_STORES = 64  # that each load is compared with
_LEAST_READS = 4  # of each cell, on average, for a copy to pay


class _CopiedRow(NamedTuple):
    loop: Op
    memory: Memory
    indices: tuple[Value | None, ...]  # None on the axes that are copied whole

    @property
    def shape(self) -> list[int]:
        return [n.value for n, index in zip(self.memory.shape, self.indices) if not index and isinstance(n, Const)]


def copy_rows(kernel: Kernel) -> Kernel:
    """Returns `kernel` itself if nothing is worth copying."""
    rows = _RowFinder(kernel).rows() if kernel.memories(Scope.PRIVATE) else {}
    return _RowCopyWriter(kernel, rows).run() if rows else kernel


class _RowFinder:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._forms = kernel, Affine()
        self._accesses, self._nesting, self._bounds = Accesses(kernel), Nesting(kernel), most_trips(kernel)
        self._counters = {op.blocks[0].params[0] for op in self._bounds if op.name == "for"}

    def rows(self) -> dict[Op, _CopiedRow]:
        """For each load that is to read a copy."""
        found, sizes, total = {}, {}, 0
        for memory in Refills(self._accesses, self._nesting, Uniformity(self._kernel)).obstacles:
            ops, stores = self._accesses.by_array[memory], defaultdict(list)
            for op in ops:
                for loop in self._nesting.loops_around(op) if op.name != "load" else ():
                    stores[loop].append(op)
            for load in ops if memory.scope is Scope.PRIVATE else ():
                if load.name == "load" and (row := self._row(load, stores)):
                    if row not in sizes:
                        sizes[row] = total = total + math.prod(row.shape) * memory.type.size * bool(row.shape)
                    if sizes[row] <= _MAX_BYTES or not row.shape:
                        found[load] = row
        return found

    def _row(self, load: Op, stores: dict[Op, list[Op]]) -> _CopiedRow | None:
        """That of the outermost loop that has one."""
        loops, depth = self._nesting.loops_around(load), self._nesting.depth
        for n, loop in enumerate(loops):
            row = _CopiedRow(
                loop, load.array, tuple(None if depth(index) > depth(loop) else index for index in load.indices)
            )
            reads = math.prod(self._bounds[inner] for inner in loops[n:])
            if len(loops) - n > len(row.shape) and reads >= _LEAST_READS * math.prod(row.shape):
                if len(stores[loop]) <= _MAX_STORES and all(self._misses(store, row) for store in stores[loop]):
                    return row
        return None

    def _misses(self, store: Op, row: _CopiedRow) -> bool:
        path = self._nesting.path(store)
        tests = [
            set(test.op.args)
            for op, inner in zip(path, path[1:])
            if op.name == "if"
            for test, truth in implied(op.args[0], self._nesting.block_of[inner] is op.blocks[0])
            if test.op and test.op.name == ("ne" if truth else "eq")
        ]
        pairs = [(own, index) for own, index in zip(store.indices, row.indices) if index]
        return any({own, index} in tests or self._differ(own, index) for own, index in pairs)

    def _differ(self, a: Value, b: Value) -> bool:
        """Whether they start apart, and counters only part them further."""
        gap = self._forms[a] - self._forms[b]
        sign = 1 if gap.constant > 0 else -1
        steps = [step * sign if atom in self._counters else 0 for atom, step in gap.terms.items()]
        return all(0 < step <= _MAX_STEP for step in (gap.constant * sign, *steps))


class _RowCopyWriter(Rewriter):
    def __init__(self, source: Kernel, rows: dict[Op, _CopiedRow]) -> None:
        super().__init__(source)
        self._rows = rows
        self._before: dict[Op, list[_CopiedRow]] = defaultdict(list)
        for row in dict.fromkeys(rows.values()):
            self._before[row.loop].append(row)
        self._copies: dict[_CopiedRow, Memory | Value] = {}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        for row in self._before.get(op, ()):
            self._copies[row] = self._copy_row(row)
        if op not in self._rows:
            return self.copy(op, args)
        row = self._rows[op]
        copy = self._copies[row]
        free = [own for own, index in zip(args, row.indices) if not index]
        return (self.load(copy, free) if isinstance(copy, Memory) else copy,)

    def _copy_row(self, row: _CopiedRow) -> Memory | Value:
        """Its indices may be out of bounds if the loop never reads it, or is about to fault."""
        memory, shape = row.memory, row.shape
        fixed = [
            index and self.op("max", self.op("min", self.new(index), self.op("sub", extent, 1)), 0)
            for index, extent in zip(row.indices, memory.shape)
        ]

        def read(free: Sequence[Value]) -> Value:
            rest = iter(free)
            return self.load(memory, [index or next(rest) for index in fixed])

        def fill(*free: Value) -> None:
            if len(free) == len(shape):
                self.store(copy, free, read(free))
            else:
                self.for_(const(shape[len(free)]), (), lambda n: fill(*free, n))

        if not shape:
            return read(())
        copy = Memory.scratch(f"a row of {memory.name}", Scope.PRIVATE, memory.type, shape, location=memory.location)
        fill()
        return copy
