"""Finds atomic adds that a warp can make together, in fewer visits to memory.

An atomic costs a visit for each 32-byte sector that a warp's lanes touch, and another for each lane that repeats an
address. Adds whose addresses are a fixed distance apart form a *batch*, whose kind says how neighbouring items'
addresses probably relate. The warp looks before it relies on that, so a wrong guess costs only time.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.analysis.affine import Affine
from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.gpu.passes.narrow import split_index
from ka.ir import Block, Kernel, Op, Rewriter, Scope, Value, const
from ka.ir.hints import COLLIDING_ADD, JOINT_ADDS, SCATTERED_ADD, SLIDING_ADD, unwidened
from ka.ir.ops import IDS, PURE, READS, WRITES

_MAX_BYTES = 128  # of a batch's values, which wait in registers
_MAX_WAITING_BYTES = 160  # of all unfinished batches
_MAX_ADDS = {COLLIDING_ADD: 32, SLIDING_ADD: 16, SCATTERED_ADD: 16}
_MAX_SPAN = 16  # of the last indices in a sliding or scattered batch
_PASSED_OVER = PURE | (READS | WRITES) - {"atomic"}


def mark_joint_adds(kernel: Kernel, only_colliding: bool) -> Kernel:
    """Gives each add whose result is unused one of the kinds in `JOINT_ADDS`."""
    adds = [op for op in kernel.body.walk() if op.name == "atomic" and op.attr == "add" and op.array.type.size >= 4]
    adds = [op for op in adds if op.array.scope is not Scope.PRIVATE]
    if not adds:
        return kernel
    row, used = _AlongRow(kernel), kernel.body.used_values()
    kinds = {op: row.kind(op) for op in adds if op.result not in used}
    kinds = {op: kind for op, kind in kinds.items() if kind == COLLIDING_ADD or not only_colliding}
    return _AddTagger(kernel, kinds).run() if kinds else kernel


class _AlongRow:
    """How values change from one item to the next on the range's last axis."""

    def __init__(self, kernel: Kernel) -> None:
        self._levels, self._forms = Uniformity(kernel), Affine()
        self._same: set[Value] = set()  # for a row of the group, though not for all of it
        self._counting: set[Value] = set()
        for op in kernel.body.walk():
            if op.name in IDS and op.name != "group_id":
                if op.attr is not None:
                    (self._counting if op.attr == len(kernel.axes) - 1 else self._same).add(op.result)
            elif op.name in PURE or (op.name == "load" and op.array.scope is not Scope.PRIVATE):
                if all(map(self._is_same, op.args)):
                    self._same.add(op.result)

    def _is_same(self, value: Value) -> bool:
        return self._levels[value] < Level.ITEM or value in self._same

    def kind(self, add: Op) -> str:
        if all(map(self._is_same, add.indices)):
            return COLLIDING_ADD
        *leading, last = add.indices
        moving = [(atom in self._counting, n) for atom, n in self._forms[last].terms.items() if not self._is_same(atom)]
        return SLIDING_ADD if moving == [(True, 1)] and all(map(self._is_same, leading)) else SCATTERED_ADD


class _AddTagger(Rewriter):
    def __init__(self, source: Kernel, kinds: dict[Op, str]) -> None:
        super().__init__(source)
        self.kinds = kinds

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.kinds:
            return self.emit(op.name, args, (op.result.type,), attr=self.kinds[op], memory=op.memory)
        return self.copy(op, args)


def joint_adds(body: Block, accesses: Accesses) -> dict[Op, list[Op]]:
    """For each add of a batch, the adds to make in its place: a batch waits for its last member."""
    batches: dict[Op, list[Op]] = {}
    waiting: dict[Hashable, Op] = {}  # the last member of each unfinished batch, the stalest first
    for op in body.ops:
        is_marked = op.name == "atomic" and op.attr in JOINT_ADDS
        if is_marked:
            batches[op] = [op]
        # Nothing can see that an add is late, unless the kernel does something else to its array.
        if is_marked and op.array in accesses.kinds and accesses.reduction(op.array) == "add":
            last = waiting.pop(key := _movement(op), None)
            if last and _fits(longer := [*batches[last], op]):
                batches[op], batches[last] = longer, []
            waiting[key] = op
            while sum(_bytes(batches[each]) for each in waiting.values()) > _MAX_WAITING_BYTES:
                del waiting[next(iter(waiting))]
        elif op.name not in _PASSED_OVER:
            waiting.clear()
        for block in op.blocks:
            batches.update(joint_adds(block, accesses))
    return {op: batch for op, batch in batches.items() if len(batch) != 1 or op.attr == COLLIDING_ADD}


def _movement(op: Op) -> Hashable:
    """Equal for adds that may share a batch. They are the same distance apart in every item and trip."""
    memory, indices = op.array, [split_index(index) for index in op.indices]
    terms = [(variable, stride) for (variable, _), stride in zip(indices, memory.strides) if variable]
    if op.attr == COLLIDING_ADD:
        return memory.type, memory.scope, *terms
    if memory.strides[-1] is not const(1):
        return op
    is_record = indices[-1][0] is None  # its fields then lie next to the following record's
    return op.attr, memory, *terms, *indices[: -1 - is_record]


def _bytes(batch: Sequence[Op]) -> int:
    return sum(unwidened(add.args[-1]).type.size for add in batch)


def _fits(batch: Sequence[Op]) -> bool:
    kind = batch[0].attr
    if len(batch) > _MAX_ADDS[kind] or _bytes(batch) > _MAX_BYTES:
        return False
    if kind == COLLIDING_ADD:
        return True
    shifts = [split_index(add.indices[-1])[1] for add in batch]
    return max(shifts) - min(shifts) < _MAX_SPAN
