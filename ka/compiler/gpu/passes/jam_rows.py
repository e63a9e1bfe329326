"""Gives a thread the items of several adjacent rows, which go through their loops together.

A convolution or a product is bound by its loads, and its adjoint by its atomics. Adjacent rows make many of the same,
which a thread then makes once. That leaves fewer threads, so only a launch of `MANY_ITEMS` is run in this way.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.gpu.passes.coarsen import can_coarsen
from ka.compiler.gpu.program import MANY_ITEMS, coarse_axis
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.simplify import simplify
from ka.ir import I64, Block, Builder, Kernel, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.hints import ROLLED, SHARD, SHARE, unwidened
from ka.ir.ops import IDS, LOOPS, ORDERING, PURE

_ROWS = 4
_MAX_OPS = 400
_MAX_CARRIED = 8  # by a loop, for one item
_MOST_LEFT = 0.55  # of the accesses in loops; if more are left, the registers are better spent on threads


class Jammed(NamedTuple):
    kernel: Kernel
    rows: int


def jam_rows(kernel: Kernel) -> Jammed:
    """In the result, `position` on the coarse axis counts threads."""
    if not _may_jam(kernel):
        return Jammed(kernel, 1)
    together = simplify(_Jammer(kernel).run_together())
    _merge_adds(together)
    if _accesses_in_loops(together.body) > _MOST_LEFT * _ROWS * _accesses_in_loops(kernel.body):
        return Jammed(kernel, 1)
    jammer = _Jammer(kernel)
    jammer.choose(together.body)
    return Jammed(jammer.kernel, _ROWS)


def _may_jam(kernel: Kernel) -> bool:
    if len(kernel.axes) < 2 or not can_coarsen(kernel) or kernel.memories(Scope.PRIVATE):
        return False
    ops = list(kernel.body.walk())
    if len(ops) > _MAX_OPS or not _accesses_in_loops(kernel.body):
        return False
    if any(op.name in ORDERING or op.name == "print" or len(op.results) > _MAX_CARRIED for op in ops):
        return False
    return not any("atomic" in kinds for kinds in Accesses(kernel).kinds.values())  # an item may wait for another


def _accesses_in_loops(block: Block) -> int:
    loops = [op for op in block.walk() if op.name in LOOPS]
    return sum(bool(op.memory) for loop in loops for op in loop.walk())


class _Jammer(Rewriter):
    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.axis = coarse_axis(len(source.axes))
        self.row: Value = const(0)  # the position of the item that is being copied
        self.read_only = Accesses(source).read_only

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.attr == SHARD:
            return (self.pure(op.name, (self.linear_id("group_id"), args[1]), I64, SHARD),)
        if op.name not in IDS or op.attr != self.axis:
            return self.copy(op, args)
        if op.name == "position":
            return (self.row,)
        width = self.kernel.axes[self.axis].workgroup
        return (self.op("mod" if op.name == "local_id" else "floordiv", self.row, width),)

    def run_together(self) -> Kernel:
        first = self.op("mul", self.id("position", self.axis), _ROWS)
        self._together(self.source.body, [(self.op("add", first, n), {}) for n in range(_ROWS)])
        return self.kernel

    def _together(self, block: Block, items: list[tuple[Value, dict[Value, Value]]]) -> list[Value]:
        """An item is its row, and what the old values are for it. Gives what they all yield, item by item."""
        for op in block.ops:
            self.location = op.location
            operands = [[renamed.get(arg, arg) for arg in op.args] for _, renamed in items]
            if op.name in ("for", "if") and len({args[0] for args in operands}) == 1:
                carried = [arg for args in operands for arg in args[1:]]
                blocks = [self._joint_block(inner, items) for inner in op.blocks]
                self.location = op.location
                _share_out(op.results, self.control(op.name, [operands[0][0], *carried], *blocks), items)
                continue
            is_movable = op.name in PURE or (op.name == "load" and op.array in self.read_only)
            is_shared = is_movable and not (op.name in IDS and op.attr == self.axis)
            made: dict[Hashable, Sequence[Value]] = {}
            for (self.row, self.renamed), args in zip(items, operands):
                key = tuple(args) if is_shared else self.row
                if key not in made:
                    made[key] = self.rewrite(op, args)
                self.renamed.update(zip(op.results, made[key]))
        return [renamed.get(value, value) for _, renamed in items for value in block.yields]

    def _joint_block(self, block: Block, items: list[tuple[Value, dict[Value, Value]]]) -> Block:
        counter, carried = block.params[:1], block.params[1:]

        def body(*params: Value) -> list[Value]:
            _share_out(counter, params[:1] * len(items), items)
            _share_out(carried, params[1:], items)
            return self._together(block, items)

        return self.build([param.type for param in (*counter, *carried * len(items))], body)

    def choose(self, together: Block) -> None:
        """A small launch has one row a thread, and at the range's edge a thread takes its rows in turn."""
        items: Value = const(1)
        for axis in self.kernel.axes:
            padded = self.op("min", self.op("mul", axis.groups, axis.workgroup), MANY_ITEMS)
            items = self.op("min", self.op("mul", items, padded), MANY_ITEMS)
        is_large, size = self.op("le", MANY_ITEMS, items), self.kernel.axes[self.axis].size
        rows = self.select(is_large, const(_ROWS), const(1))
        first = self.op("mul", self.id("position", self.axis), rows)

        def alone(number: Value) -> None:
            self.row = self.op("add", first, number)
            self.when(self.op("lt", self.row, size), partial(self.inline, self.source.body))

        def in_turn() -> None:
            self.emit("for", (rows,), attr=ROLLED, blocks=[self.build([I64], alone)])

        is_whole = self.op("and", is_large, self.op("le", self.op("add", first, _ROWS), size))
        self.control("if", (is_whole,), together, self.build((), in_turn))


def _share_out(olds: Sequence[Value], news: Sequence[Value], items: list[tuple[Value, dict[Value, Value]]]) -> None:
    for n, (_, renamed) in enumerate(items):
        renamed.update(zip(olds, news[n * len(olds) :]))


def _merge_adds(kernel: Kernel) -> None:
    """In place: a block's adds to one cell become one. They are summed in pairs, as a share that is widened may be."""
    accesses, builder = Accesses(kernel), Builder(kernel)
    for block in [kernel.body, *(block for op in kernel.body.walk() for block in op.blocks)]:
        cells: dict[tuple[Memory, tuple[Value, ...]], list[Op]] = {}
        for op in block.ops:
            if op.name == "atomic" and op.array.type.size >= 4 and accesses.reduction(op.array) == "add":
                cells.setdefault((op.array, op.indices), []).append(op)
        sums: dict[Op, list[tuple[int, Value]]] = {}  # for each add, its cell's partial sums and their numbers of terms
        for first, *others in cells.values():
            sums |= dict.fromkeys(others, sums.setdefault(first, []))
        lasts = {adds[-1] for adds in cells.values()}
        ops, block.ops, builder.block = block.ops, [], block
        for op in ops:
            if op not in sums:
                block.ops.append(op)
                continue
            builder.location, partials, terms, share = op.location, sums[op], 1, unwidened(op.args[-1])
            while partials and partials[-1][0] == terms and partials[-1][1].type is share.type:
                terms, share = 2 * terms, builder.op("add", partials.pop()[1], share)
            partials.append((terms, share))
            if op in lasts:
                total, *others = (builder.pure("cast", (value,), op.array.type, SHARE) for _, value in partials)
                for other in others:
                    total = builder.op("add", total, other)
                builder.atomic("add", op.array, op.indices, total)
    prune(kernel)
