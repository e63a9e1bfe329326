"""Finds atomic adds whose address is probably the same for neighbouring items, and whose result is unused.

Their kind becomes `COLLIDING_ADD`. A warp that finds itself together on one address sums first and adds once, so
a wrong guess costs only time. Adds whose addresses move together are made as one, which shares the shuffles.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.gpu.passes.narrow import split_index
from ka.ir import Block, Kernel, Op, Rewriter, Scope, Value
from ka.ir.hints import COLLIDING_ADD
from ka.ir.ops import IDS, PURE, READS, WRITES

_MAX_TOGETHER = 16  # each waits in a register
_PASSED_OVER = PURE | (READS | WRITES) - {"atomic"}


def mark_colliding_adds(kernel: Kernel) -> Kernel:
    adds = [op for op in kernel.body.walk() if op.name == "atomic" and op.attr == "add" and op.array.type.size >= 4]
    adds = [op for op in adds if op.array.scope is not Scope.PRIVATE]
    if not adds:
        return kernel
    levels, used, last = Uniformity(kernel), kernel.body.used_values(), len(kernel.axes) - 1
    along_row: set[Value] = set()  # the same for a row of the group, though not for all of it

    def is_shared(value: Value) -> bool:
        return levels[value] < Level.ITEM or value in along_row

    for op in kernel.body.walk():
        if op.name in IDS and op.name != "group_id":
            if op.attr not in (last, None):
                along_row.add(op.result)
        elif op.name in PURE or (op.name == "load" and op.array.scope is not Scope.PRIVATE):
            if all(map(is_shared, op.args)):
                along_row.add(op.result)
    marked = {op for op in adds if op.result not in used and all(map(is_shared, op.indices))}
    return _AddTagger(kernel, marked).run() if marked else kernel


def joint_adds(body: Block, accesses: Accesses) -> dict[Op, list[Op]]:
    """For each colliding add, the adds to make in its place: a batch waits for its last member."""
    batches: dict[Op, list[Op]] = {}
    waiting: dict[Hashable, Op] = {}
    for op in body.ops:
        if op.name == "atomic" and op.attr == COLLIDING_ADD:
            batches[op] = [op]
        if op in batches and accesses.reduction(op.array) == "add":  # so nothing can see that it is late
            last = waiting.get(key := _movement(op))
            if last and len(batches[last]) < _MAX_TOGETHER:
                batches[op], batches[last] = [*batches[last], op], []
            waiting[key] = op
        elif op.name not in _PASSED_OVER:
            waiting.clear()
        for block in op.blocks:
            batches.update(joint_adds(block, accesses))
    return batches


def _movement(op: Op) -> Hashable:
    """Equal for accesses that are the same distance apart in every item and trip."""
    terms = [(split_index(index)[0], stride) for index, stride in zip(op.indices, op.array.strides)]
    return op.array.type, op.array.scope, *[term for term in terms if term[0]]


class _AddTagger(Rewriter):
    def __init__(self, source: Kernel, marked: set[Op]) -> None:
        super().__init__(source)
        self.marked = marked

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.marked:
            return self.emit(op.name, args, (op.result.type,), attr=COLLIDING_ADD, memory=op.memory)
        return self.copy(op, args)
