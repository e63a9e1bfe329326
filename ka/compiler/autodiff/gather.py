"""Turns the scatter of a cheap stencil's adjoint into a gather.

Item `p` would add `g_k(p)` to cell `p + d_k`, atomically, for each point `k` of the stencil. Instead it owns cell
`p + d_0`, and works out what its neighbours would have added there. Cells that no item owns, beyond the range's
edge, keep their atomics. Since items now read their neighbours' seeds, a second kernel consumes those.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.slices import Slice
from ka.compiler.autodiff.nesting import Nesting
from ka.compiler.passes.dead_code import keep_only
from ka.compiler.passes.neighbour_checks import NeighbourChecks
from ka.compiler.passes.simplify import simplify
from ka.ir import BOOL, Kernel, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.ops import COLLECTIVES, PURE, REPORTING, WRITES

_MAX_COST = 12  # loads and float ops a point, on average; past this, atomics are cheaper than recomputing


class _Point(NamedTuple):
    add: Op
    shift: tuple[int, ...]  # of its cell from the owned one, on each axis of the range
    recipe: list[Op]  # computes what it adds


def gather_stencils(kernel: Kernel, seeds: set[Memory]) -> tuple[Kernel, Kernel | None]:
    """The kernel, and one to run after it if anything was changed. `seeds` are the shadows of owned outputs."""
    ops = list(kernel.body.walk())
    if not kernel.skips_padding or any(op.name in COLLECTIVES for op in ops):
        return kernel, None
    analysis, outermost = Accesses(kernel), set(kernel.body.ops)
    accesses = analysis.by_array
    changing = accesses.keys() - analysis.read_only - seeds
    stencils = {
        adds[0]: points
        for memory, adds in accesses.items()
        if memory.scope is Scope.GLOBAL and outermost.issuperset(adds)
        if (points := _points(analysis, memory, changing))
    }
    deferred = seeds & {op.memory for points in stencils.values() for point in points for op in point.recipe}
    stores = {op for memory in deferred for op in accesses[memory] if op.name in WRITES}
    consuming = Slice(kernel, stores.__contains__)
    if not stencils or any(op.memory in changing or op.name == "atomic" for op in consuming.ops if op.memory):
        return kernel, None
    rest = Slice(kernel, lambda op: op.name in WRITES | REPORTING and op not in stores)
    nesting = Nesting(kernel)
    for memory in deferred | (seeds & {op.memory for op in consuming.ops}):
        if memory not in deferred or not rest.ops.isdisjoint(_after_a_store(accesses[memory], nesting)):
            return kernel, None
    main = simplify(_StencilGatherer(kernel, stencils, stores).run())
    return main, keep_only(kernel, consuming) if stores else None


def _after_a_store(accesses: list[Op], nesting: Nesting) -> list[Op]:
    """The accesses that may follow one of the stores among them, if only on a later trip of a loop."""
    paths = [nesting.path(op) for op in accesses if op.name in WRITES]
    starts = [nesting.order[op] for path in paths for op in path if op.name != "if"]
    return [op for op in accesses if starts and nesting.order[op] >= min(starts)]


def _points(accesses: Accesses, memory: Memory, changing: set[Memory]) -> list[_Point] | None:
    kernel, adds = accesses.kernel, accesses.by_array[memory]
    stencil = accesses.stencil(memory) if len(adds) > 1 and accesses.reduction(memory) == "add" else None
    if stencil is None:
        return None
    cells = stencil.offsets.values()
    if any(len(set(column)) > 1 for n, column in enumerate(zip(*cells)) if n not in stencil.axes):
        return None
    offsets = [[cell[n] for n in stencil.axes] for cell in cells]
    centre = min(offsets, key=lambda own: sum(abs(a - b) for other in offsets for a, b in zip(own, other)))
    points, budget = [], _MAX_COST * len(adds)
    for add, offset in zip(adds, offsets):
        recipe = _recipe(add.args[-1], kernel)
        budget -= sum(op.results[0].type.is_float for op in recipe)
        movable = (op.name in PURE - {"local_id", "group_id"} or op.name == "load" for op in recipe)
        if budget < 0 or not all(movable) or any(op.memory in changing for op in recipe):
            return None
        points.append(_Point(add, tuple(a - b for a, b in zip(offset, centre)), recipe))
    return points


def _recipe(value: Value, kernel: Kernel) -> list[Op]:
    needed, pending = set(), [value]
    while pending:
        op = pending.pop().op
        if op and op not in needed:
            needed.add(op)
            pending += op.args
    return [op for op in kernel.body.ops if op in needed]


class _StencilGatherer(Rewriter):
    def __init__(self, source: Kernel, stencils: dict[Op, list[_Point]], dropped: set[Op]) -> None:
        super().__init__(source)
        self.stencils = stencils
        self.checks = NeighbourChecks(source)
        self.dropped = dropped | {point.add for points in stencils.values() for point in points}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        return () if op in self.dropped else self.copy(op, args)

    def run(self) -> Kernel:
        super().run()
        for first, points in self.stencils.items():
            self.location = first.location
            shifts = [point.shift for point in points]
            reach = [max(abs(shift[axis]) for shift in shifts) for axis in range(len(self.kernel.axes))]
            inside = self.op("and", self._has_item(reach, 1), self._has_item(reach, -1))
            own = next(point.add for point in points if not any(point.shift))
            cell = self.all_new(own.indices)
            old = self.load(own.array, cell)  # no compiler would start it before the atomics on other cells
            (total,) = self.if_(inside, partial(self._total, points, False), partial(self._total, points, True))
            self.store(own.array, cell, self.op("add", old, total))
        return self.kernel

    def _has_item(self, shift: Sequence[int], sign: int) -> Value:
        """Whether the range has an item at this one's position plus `sign * shift`."""
        has: Value = const(True, BOOL)
        for number, (axis, distance) in enumerate(zip(self.kernel.axes, shift)):
            if distance:
                there = self.op("add", self.id("position", number), sign * distance)
                has = self.op("and", has, self.bounds([there], [axis.size]))
        return has

    def _total(self, points: list[_Point], at_edge: bool) -> list[Value]:
        shares: list[Value] = []
        for point in points:
            share = partial(self._from_neighbour, point)
            if at_edge and any(point.shift):
                zero = const(0, point.add.array.type)
                shares += self.if_(self._has_item(point.shift, -1), share, partial(list, [zero]))
                unowned = self.op("not", self._has_item(point.shift, 1))
                self.when(unowned, partial(self.copy, point.add, self.all_new(point.add.args)))
            else:
                shares += share()
        return [reduce(partial(self.op, "add"), shares)]

    def _from_neighbour(self, point: _Point) -> list[Value]:
        """What the item whose cell for this point is the one owned here would add."""
        if not any(point.shift):
            return [self.new(point.add.args[-1])]
        theirs: dict[Value, Value] = {}
        item = [
            self.op("sub", self.global_id(n), self.op("mul", axis.step, shift))
            for n, (axis, shift) in enumerate(zip(self.kernel.axes, point.shift))
        ]
        for op in point.recipe:
            if op.name == "load" and self.kernel.boundscheck:
                self.checks.emit(self, op, lambda value: theirs.get(value) or self.new(value), item)
            if op.name == "position":
                theirs[op.result] = self.op("sub", self.id("position", op.attr), point.shift[op.attr])
            else:
                (theirs[op.result],) = self.copy(op, [theirs.get(arg, arg) for arg in op.args])
        return [theirs.get(point.add.args[-1], point.add.args[-1])]
