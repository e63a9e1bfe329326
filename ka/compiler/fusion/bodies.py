"""A kernel's body at one launch's range and layouts, ready to be joined to others.

An array that each item touches at one place, linear in its position, becomes a *cell*: an array with no axes, which
stands for that item's element. Launches may run as one where they share nothing but cells.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ka.compiler.analysis.affine import Affine
from ka.compiler.analysis.costs import cost
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.simplify import Simplifier
from ka.ir import I64, Axis, Kernel, Memory, Op, Param, Rewriter, Scope, Value, const
from ka.ir.ops import COLLECTIVES, LOOPS, MARKERS

Ints: TypeAlias = tuple[int, ...]
Place: TypeAlias = tuple[int, Ints]  # an offset, and a stride on each axis of the range, in elements

_UNJOINABLE = {*COLLECTIVES, "local_id", "group_id", "fence", "print"}
_MAX_CELLS = 4  # of one array


class Operand(NamedTuple):
    """One of a body's arrays: a cell of the launch's array at `position`, or with no `place` all of it."""

    position: int
    place: Place | None
    reads: bool  # what was there before
    writes: bool
    overwrites: bool  # every item stores its cell


class FixedBody:
    """It has no checks, so it serves only launches that cannot fault. Its range has no axes of one item."""

    def __init__(self, kernel: Kernel, shape: Ints, operands: list[Operand], extents: dict[Param, int]) -> None:
        self.kernel, self.shape, self.operands = kernel, shape, operands
        self.extents = extents  # that its code takes at run time, beside `kernel.scalars`
        ops = list(kernel.body.walk())
        self.size, self.cost = len(ops), sum(map(cost, ops))
        self.has_loops = any(op.name in LOOPS for op in ops)
        self.has_atomics = any(op.name == "atomic" for op in ops)


def is_joinable(kernel: Kernel, takes_loops: bool = False) -> bool:
    """Whether its items may be grouped and numbered in any way.

    Loops have layouts of their own. One that `takes_loops` gives those up for loops in a branch, which may be rare.
    """
    names = {op.name for op in kernel.body.ops} if takes_loops else kernel.body.op_names()
    of_groups = {value for axis in kernel.axes for value in (axis.workgroup, axis.groups)}
    return (
        kernel.workgroup is None
        and kernel.skips_padding
        and _UNJOINABLE.isdisjoint(kernel.body.op_names())
        and LOOPS.isdisjoint(names)
        and of_groups.isdisjoint(kernel.body.used_values())
        and not kernel.memories(Scope.PRIVATE)
    )


def body_of(
    kernel: Kernel, ranges: Sequence[range], layouts: Sequence[tuple[Ints, Ints]], fixes_extents: bool
) -> FixedBody:
    """`layouts` are the arrays' shapes, and strides in elements. Extents become constants if it `fixes_extents`."""
    specialiser = _LayoutFixer(kernel, ranges, layouts, fixes_extents)
    kernel, shape, extents = specialiser.run(), specialiser.shape, specialiser.extents
    forms, accesses = Affine(), [op for op in kernel.body.walk() if op.memory]

    def place(op: Op, extents_of_array: Ints, strides: Ints) -> Place | None:
        offset, steps = 0, [0] * len(shape)
        for index, extent, stride in zip(op.indices, (*extents_of_array, 2), (*strides, 1)):
            form = forms[index]
            start, slopes = form.constant, [0] * len(shape)
            for term, n in form.terms.items():
                if isinstance(term, Param) and term in extents:
                    start += n * extents[term]
                elif term.op and term.op.name == "position":
                    slopes[term.op.attr] += n
                else:
                    return None
            spans = [slope * (size - 1) for slope, size in zip(slopes, shape)]
            if start + sum(min(span, 0) for span in spans) < 0 or start + sum(max(span, 0) for span in spans) >= extent:
                return None
            offset, steps = offset + start * stride, [step + slope * stride for step, slope in zip(steps, slopes)]
        return offset, tuple(steps)

    memories: dict[Op, Memory] = {}
    operands: dict[Memory, Operand] = {}
    certain = set(kernel.body.ops)
    for position, array in enumerate(kernel.arrays):
        ops = [op for op in accesses if op.memory is array]
        cells: dict[Place | None, list[Op]] = {}
        for op in ops:
            cells.setdefault(place(op, *layouts[position]), []).append(op)
        for at, own in (cells if _are_cells(array, cells, shape) else {None: ops}).items():
            memory = array if at is None else Memory(array.name, Scope.GLOBAL, array.type, (), ())
            stores = [op for op in own if op.name != "load"]
            overwrites = at is not None and not certain.isdisjoint(stores)
            reads = not (overwrites and own[0].name == "store" and own[0] in certain)
            operands[memory] = Operand(position, at, reads, bool(stores), overwrites)
            memories.update(dict.fromkeys(own, memory))
    kernel = _ToCells(kernel, memories).run()
    kernel.arrays, kernel.overlaps = list(operands), ()
    prune(kernel)
    used = kernel.body.used_values()
    return FixedBody(kernel, shape, list(operands.values()), {name: n for name, n in extents.items() if name in used})


def _are_cells(array: Memory, cells: dict[Place | None, list[Op]], shape: Ints) -> bool:
    ops = [op for own in cells.values() for op in own]
    is_written, atomics = any(op.name != "load" for op in ops), {op.attr for op in ops if op.name == "atomic"}
    if len(cells) > (_MAX_CELLS if (is_written or array.is_complex) and not atomics else 1) or atomics - {"add"}:
        return False
    return all(at is not None and (not is_written or _is_one_each(shape, at[1])) for at in cells)


def _is_one_each(shape: Ints, strides: Ints) -> bool:
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * (extent - 1)
    return True


def axes_of_rank(rank: int) -> list[Axis]:
    return [Axis.make(axis, True, None) for axis in range(rank)]


def inner_sizes(shape: Ints) -> list[int]:
    """How many items one step along each axis passes."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _LayoutFixer(Simplifier):
    def __init__(
        self, source: Kernel, ranges: Sequence[range], layouts: Sequence[tuple[Ints, Ints]], fixes_extents: bool
    ) -> None:
        super().__init__(source)
        self._long = [axis for axis, ids in enumerate(ranges) if len(ids) > 1]
        self.shape = tuple([len(ranges[axis]) for axis in self._long]) or (1,)
        self.kernel.axes = tuple(axes_of_rank(len(self.shape)))
        names: dict[int, Param] = {}

        def extent(n: int) -> Value:
            return const(n) if fixes_extents else names.setdefault(n, Param(I64, f"extent{len(names)}"))

        pairs: list[tuple[Value, Value]] = []
        for axis, ids in zip(source.axes, ranges):
            pairs += zip(axis, (extent(len(ids)), const(ids.start), const(ids.step)))
        for array, (shape, strides) in zip(source.arrays, layouts):
            pairs += [*zip(array.shape, map(extent, shape)), *zip(array.strides, map(const, strides))]
        self.renamed.update({old: new for old, new in pairs if isinstance(old, Param)})
        self.extents = {name: n for n, name in names.items()}

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "position":
            return [self.id("position", self._long.index(op.attr)) if op.attr in self._long else const(0)]
        if op.name in MARKERS or op.name == "assume_uniform":
            return args[:1]
        return () if op.name == "check" else super().rewrite(op, args)


class _ToCells(Rewriter):
    def __init__(self, source: Kernel, memories: dict[Op, Memory]) -> None:
        super().__init__(source)
        self._memories = memories

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        cell = self._memories.get(op)
        if cell is None or cell is op.memory:
            return self.copy(op, args)
        if op.name == "store":
            self.store(cell, (), args[-1])
            return ()
        old = self.load(cell, ())
        if op.name == "atomic":
            self.store(cell, (), self.op("add", old, args[-1]))
        return [old]
