"""Gathers atomics on one cell in a register of each thread, and ends the kernel with one atomic a group.

This is sound if the kernel does nothing else to the array, and uses none of the results.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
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
        self.fixed: dict[Value, tuple[int, int]] = {}  # the number and depth of what needs no item's state
        for op in source.body.walk():
            if op.name in _OF_THE_GROUP and not op.result.type.is_float:
                if None not in (operands := [self._number(arg) for arg in op.args]):
                    depth = 1 + max([self.fixed[arg][1] for arg in op.args if arg in self.fixed], default=0)
                    key = (op.name, op.attr, op.result.type, *operands)
                    if depth < _MAX_DEPTH:
                        self.fixed[op.result] = self.numbers.setdefault(key, len(self.numbers)), depth

    def _number(self, value: Value) -> Hashable:
        return value if isinstance(value, Const | Param) else self.fixed.get(value, (None,))[0]

    def cell_key(self, op: Op) -> Hashable:
        if op.name != "atomic" or op.attr not in ("add", "min", "max") or op.array.scope is not Scope.GLOBAL:
            return None
        if op.array.type.size < 4 or self.accesses.reduction(op.array) != op.attr:
            return None
        indices = [self._number(index) for index in op.indices]
        return None if None in indices else (op.array, *indices)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        key = self.cell_key(op)
        if key is None or (key not in self.cells and len(self.cells) == _MAX_CELLS):
            return self.copy(op, args)
        if key not in self.cells:
            self.cells[key] = _CellTotal(op, Memory.scratch("total", Scope.PRIVATE, op.array.type, ()))
        total = self.cells[key].total
        self.store(total, (), self.op(op.attr, self.load(total, ()), args[-1]))
        return ()


def _flush(builder: Builder, cell: _CellTotal) -> None:
    """A total that is still the identity is left out: no item may have checked the cell's index."""
    op, type = cell.atomic, cell.total.type
    builder.location = op.location
    (total,) = builder.emit("group_reduce", (builder.load(cell.total, ()),), (type,), attr=op.attr)
    bits = Type(f"uint{type.bits}")
    touched = builder.op("ne", builder.bitcast(total, bits), builder.bitcast(neutral(op.attr, type), bits))
    (leader,) = builder.emit("is_leader", (), (BOOL,))
    copies: dict[Value, Value] = {}

    def again(value: Value) -> Value:
        if value.op and value not in copies:
            copies[value] = builder.pure(value.op.name, [*map(again, value.op.args)], value.type, value.op.attr)
        return copies.get(value, value)

    def update() -> None:
        builder.atomic(op.attr, op.array, [*map(again, op.indices)], total)

    builder.when(builder.op("and", leader, touched), update)
