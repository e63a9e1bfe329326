"""Runs the items of several adjacent rows through their loops together.

A convolution or a product is bound by its loads, and its adjoint by its atomics. Adjacent rows make many of the same,
which are then made once. Each backend says which rows a thread takes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.passes.dead_code import prune
from ka.compiler.passes.guarded_products import assume_finite_factors
from ka.compiler.passes.simplify import simplify
from ka.ir import I64, Block, Builder, Kernel, Memory, Op, Rewriter, Scope, Value, const
from ka.ir.hints import SHARD, SHARE, unwidened
from ka.ir.ops import COLLECTIVES, IDS, LOOPS, ORDERING, PURE

ROWS = 4
_MAX_OPS = 400
_MAX_CARRIED = 8  # by a loop, for one item
_MOST_LEFT = 0.55  # of the accesses in loops; if more are left, the registers are better spent otherwise
_BARRED = ORDERING | COLLECTIVES | {"print"}

_Items: TypeAlias = list[tuple[Value, dict[Value, Value]]]  # each one's row, and what the old values are for it


def jammed(kernel: Kernel, first_row: Callable[[RowCopier], Value]) -> Block | None:
    """A body for `ROWS` rows from the first, if they share enough. Rows lie along the range's last axis but one."""
    if not _may_jam(kernel):
        return None
    jammer = _Jammer(kernel)
    first = first_row(jammer)
    jammer.together(kernel.body, [(jammer.op("add", first, n), {}) for n in range(ROWS)])
    together = simplify(jammer.kernel)
    _merge_adds(together)
    pays = _accesses_in_loops(together.body) <= _MOST_LEFT * ROWS * _accesses_in_loops(kernel.body)
    return assume_finite_factors(together).body if pays else None


def _may_jam(kernel: Kernel) -> bool:
    if len(kernel.axes) < 2 or not kernel.skips_padding or not _accesses_in_loops(kernel.body):
        return False
    ops = list(kernel.body.walk())
    if len(ops) > _MAX_OPS or any(op.memory and op.memory.scope is not Scope.GLOBAL for op in ops):
        return False
    if any(op.name in _BARRED or len(op.results) > _MAX_CARRIED for op in ops):
        return False
    return not any("atomic" in kinds for kinds in Accesses(kernel).kinds.values())  # an item may wait for another


def _accesses_in_loops(block: Block) -> int:
    loops = [op for op in block.walk() if op.name in LOOPS]
    return sum(bool(op.memory) for loop in loops for op in loop.walk())


class RowCopier(Rewriter):
    """Copies ops for the item at position `row`, which need not be the position that the backend gives."""

    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.axis = len(source.axes) - 2
        self.row: Value = const(0)

    def has_items(self, least: int) -> Value:
        """Whether the launch has so many, with padding."""
        items: Value = const(1)
        for axis in self.kernel.axes:
            padded = self.op("min", self.op("mul", axis.groups, axis.workgroup), least)
            items = self.op("min", self.op("mul", items, padded), least)
        return self.op("le", least, items)

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.attr == SHARD:
            return (self.pure(op.name, (self.linear_id("group_id"), args[1]), I64, SHARD),)
        if op.name not in IDS or op.attr != self.axis:
            return self.copy(op, args)
        if op.name == "position":
            return (self.row,)
        width = self.kernel.axes[self.axis].workgroup
        return (self.op("mod" if op.name == "local_id" else "floordiv", self.row, width),)


class _Jammer(RowCopier):
    def __init__(self, source: Kernel) -> None:
        super().__init__(source)
        self.read_only = Accesses(source).read_only

    def together(self, block: Block, items: _Items) -> list[Value]:
        """Gives what they all yield, item by item."""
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

    def _joint_block(self, block: Block, items: _Items) -> Block:
        counter, carried = block.params[:1], block.params[1:]

        def body(*params: Value) -> list[Value]:
            _share_out(counter, params[:1] * len(items), items)
            _share_out(carried, params[1:], items)
            return self.together(block, items)

        return self.build([param.type for param in (*counter, *carried * len(items))], body)


def _share_out(olds: Sequence[Value], news: Sequence[Value], items: _Items) -> None:
    for n, (_, renamed) in enumerate(items):
        renamed.update(zip(olds, news[n * len(olds) :]))


def _merge_adds(kernel: Kernel) -> None:
    """In place: a block's adds to one cell become one. Shares that are widened are summed first only in pairs."""
    accesses, builder = Accesses(kernel), Builder(kernel)
    for block in kernel.body.all_blocks():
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
            is_whole = share.type is op.array.type
            while partials and partials[-1][1].type is share.type and (partials[-1][0] == terms or is_whole):
                terms, share = 2 * terms, builder.op("add", partials.pop()[1], share)
            partials.append((terms, share))
            if op in lasts:
                total, *rest = (builder.pure("cast", (value,), op.array.type, SHARE) for _, value in partials)
                for other in rest:
                    total = builder.op("add", total, other)
                builder.atomic("add", op.array, op.indices, total)
    prune(kernel)
