"""Gathers atomics on one cell in a register of each thread, and ends the kernel with one atomic a group.

A cell that is chosen by the column, as a layer's bias is, gets one atomic a thread, which takes several rows.

This is sound if the kernel does nothing else to the array, and uses none of the results.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.gpu.passes.coarsen import can_coarsen
from ka.compiler.gpu.program import coarse_axis
from ka.ir import BOOL, Block, Builder, Const, Kernel, Memory, Op, Param, Rewriter, Scope, Type, Value
from ka.ir.folding import neutral
from ka.ir.hints import SHARD
from ka.ir.ops import IDS, PURE

_MAX_CELLS = 32  # each takes a register or two
_MAX_DEPTH = 32
_OF_THE_GROUP = PURE - IDS | {"group_id"}


class _CellTotal(NamedTuple):
    atomic: Op  # the first of those on this cell
    total: Memory
    is_of_group: bool  # else each thread has its own cell


class _Invariant(NamedTuple):
    """A value that is the same for all the items that a thread takes."""

    number: int  # equal for equal expressions
    depth: int
    axes: frozenset[int]  # along which it differs within a group


class Accumulated(NamedTuple):
    kernel: Kernel
    before: Block  # every thread runs these two once, padding or not
    after: Block
    per_group: bool  # some cell depends on the group's id


def accumulate(kernel: Kernel, accesses: Accesses) -> Accumulated:
    accumulator = _Accumulator(kernel, accesses)
    if not any(map(accumulator.cell_key, kernel.body.walk())):
        return Accumulated(kernel, Block(), Block(), False)
    gathered, before, after = accumulator.run(), Block(), Block()
    for cell in accumulator.cells.values():
        with accumulator.inside(before):
            accumulator.store(cell.total, (), neutral(cell.atomic.attr, cell.total.type))
        with accumulator.inside(after):
            _flush(accumulator, cell)
    per_group = any(_follows_group(index) for cell in accumulator.cells.values() for index in cell.atomic.indices)
    return Accumulated(gathered, before, after, per_group)


def _follows_group(index: Value) -> bool:
    pending, seen = [index], {index}
    for op in (value.op for value in pending):
        if op and op.name == "group_id":
            return True
        if op and op.attr != SHARD:
            pending += [arg for arg in op.args if arg not in seen]
            seen.update(op.args)
    return False


def enclose(kernel: Kernel, before: Block, after: Block) -> Kernel:
    """Join what `accumulate` set apart to the body, once that is final."""
    whole = Block()
    whole.ops = before.ops + kernel.body.ops + after.ops
    return kernel.with_body(whole)


class _Accumulator(Rewriter):
    def __init__(self, source: Kernel, accesses: Accesses) -> None:
        super().__init__(source)
        self.accesses = accesses
        self.cells: dict[Hashable, _CellTotal] = {}
        self.numbers: dict[Hashable, int] = {}
        self.fixed: dict[Value, _Invariant] = {}
        coarse, takes_rows = coarse_axis(len(source.axes)), can_coarsen(source)
        for op in source.body.walk():
            is_own_id = takes_rows and (op.name == "local_id" or (op.name == "position" and op.attr != coarse))
            if is_own_id or (op.name in _OF_THE_GROUP and not op.result.type.is_float):
                if None not in (operands := [self._number(arg) for arg in op.args]):
                    depth = 1 + max([self.fixed[arg].depth for arg in op.args if arg in self.fixed], default=0)
                    key = (op.name, op.attr, op.result.type, *operands)
                    if depth < _MAX_DEPTH:
                        axes = frozenset([op.attr]) if is_own_id else self._axes(op.args)
                        self.fixed[op.result] = _Invariant(self.numbers.setdefault(key, len(self.numbers)), depth, axes)

    def _number(self, value: Value) -> Hashable:
        return value if isinstance(value, Const | Param) else self.fixed.get(value, (None,))[0]

    def _axes(self, values: Sequence[Value]) -> frozenset[int]:
        return frozenset(axis for value in values if value in self.fixed for axis in self.fixed[value].axes)

    def cell_key(self, op: Op) -> Hashable:
        if op.name != "atomic" or op.attr not in ("add", "min", "max") or op.array.scope is not Scope.GLOBAL:
            return None
        if op.array.type.size < 4 or self.accesses.reduction(op.array) != op.attr:
            return None
        indices, axes = [self._number(index) for index in op.indices], self._axes(op.indices)
        is_of_row = axes and len(self.source.axes) - 1 not in axes  # which a warp sums best
        return None if None in indices or is_of_row else (op.array, *indices)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        key = self.cell_key(op)
        if key is None or (key not in self.cells and len(self.cells) == _MAX_CELLS):
            return self.copy(op, args)
        if key not in self.cells:
            total = Memory.scratch("total", Scope.PRIVATE, op.array.type, ())
            self.cells[key] = _CellTotal(op, total, not self._axes(op.indices))
        total = self.cells[key].total
        self.store(total, (), self.op(op.attr, self.load(total, ()), args[-1]))
        return ()


def _flush(builder: Builder, cell: _CellTotal) -> None:
    """A total that is still the identity is left out: no item may have checked the cell's index."""
    op, type = cell.atomic, cell.total.type
    builder.location = op.location
    total, bits = builder.load(cell.total, ()), Type(f"uint{type.bits}")
    if cell.is_of_group:
        (total,) = builder.emit("group_reduce", (total,), (type,), attr=op.attr)
    is_due = builder.op("ne", builder.bitcast(total, bits), builder.bitcast(neutral(op.attr, type), bits))
    if cell.is_of_group:
        is_due = builder.op("and", builder.emit("is_leader", (), (BOOL,))[0], is_due)
    copies: dict[Value, Value] = {}

    def again(value: Value) -> Value:
        if value.op and value not in copies:
            copies[value] = builder.pure(value.op.name, [*map(again, value.op.args)], value.type, value.op.attr)
        return copies.get(value, value)

    def update() -> None:
        builder.atomic(op.attr, op.array, [*map(again, op.indices)], total)

    builder.when(is_due, update)
