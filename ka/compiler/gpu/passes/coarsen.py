"""Keeps padding items out of the body, and gives one thread the items of several groups.

A light kernel is bound by how many loads are in flight, so its items' ops are interleaved: all their loads are
issued before the first is needed. In the result `position`, `group_id` and `in_range` take an operand, which
says which of the thread's groups is meant. No `Rewriter` may follow, as it would fold that operand.
"""

from __future__ import annotations

from collections.abc import Sequence

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.gpu.program import coarse_axis
from ka.ir import BOOL, I64, Block, Builder, Kernel, Op, Scope, Value, const
from ka.ir.hints import ROLLED
from ka.ir.ops import LOOPS, OPS, ORDERING, PURE

_BYTES_IN_FLIGHT = 64  # of one thread
_MAX_INTERLEAVED = 4
_MAX_LOADS = 16
_MAX_OPS = 150
_MAX_ATOMICS = 3  # that every item makes; more take longer than its loads
_HEAVY = LOOPS | ORDERING | {"print"}
_SLOTTED = {name for name, op in OPS.items() if op.signature.startswith("slot")}


def can_coarsen(kernel: Kernel) -> bool:
    """Items that share nothing with their group may run in any thread."""
    return kernel.skips_padding and not kernel.memories(Scope.LOCAL)


def can_repeat(accesses: Accesses) -> bool:
    """Whether one group of threads may run several whole groups in turn."""
    return can_coarsen(accesses.kernel) or not (accesses.kernel.memories(Scope.LOCAL) or _may_wait(accesses))


def _may_wait(accesses: Accesses) -> bool:
    return any("atomic" in kinds for kinds in accesses.kinds.values())


def interleaving(accesses: Accesses, accumulated: Kernel) -> int:
    """How many items a thread should run at once. `accumulated` has just the atomics that still go to memory."""
    kernel = accesses.kernel
    ops = [op for op in kernel.body.walk() if op.name != "check" and not (op.results and op.results[0].type is I64)]
    loads = [op for op in kernel.body.walk() if op.name == "load"]
    heavy = not _HEAVY.isdisjoint(kernel.body.op_names()) or len(ops) > _MAX_OPS
    heavy = heavy or sum(op.name == "atomic" for op in accumulated.body.ops) > _MAX_ATOMICS
    if heavy or _may_wait(accesses) or kernel.memories(Scope.PRIVATE) or not can_coarsen(kernel):
        return 1
    fresh_bytes = sum(array.type.size * (1 + array.is_complex) for array in {op.array for op in loads})
    count = _MAX_INTERLEAVED
    while count > 1 and (count * fresh_bytes > _BYTES_IN_FLIGHT or count * len(loads) > _MAX_LOADS):
        count //= 2
    return count


def coarsen(kernel: Kernel, interleaved: int, repeats: bool) -> Kernel:
    if not (kernel.skips_padding or repeats):
        return kernel
    builder = _Interleaver(kernel.with_body(Block()))

    def single(slot: Value) -> None:
        exists = builder.in_range(slot) if kernel.skips_padding else builder.has_group(slot)
        builder.when(exists, lambda: builder.interleave(kernel.body, [slot]))

    def several(round: Value) -> None:
        first = builder.op("mul", round, interleaved)
        slots = [builder.op("add", first, n) for n in range(interleaved)]

        def at_the_edge() -> None:
            block = builder.build([I64], lambda n: single(builder.op("add", first, n)))
            builder.emit("for", (const(interleaved - 1),), attr=ROLLED, blocks=[block])

        builder.if_(builder.in_range(slots[-1]), lambda: builder.interleave(kernel.body, slots), at_the_edge)

    once = several if interleaved > 1 else single
    if repeats:
        builder.emit("for", builder.emit("repeats", (), (I64,)), attr=ROLLED, blocks=[builder.build([I64], once)])
    else:
        once(const(0))
    return builder.kernel


class _Interleaver(Builder):
    def in_range(self, slot: Value) -> Value:
        return self.emit("in_range", (slot,), (BOOL,))[0]

    def has_group(self, slot: Value) -> Value:
        axis = coarse_axis(len(self.kernel.axes))
        (group,) = self.emit("group_id", (slot,), (I64,), attr=axis)
        return self.emit("lt", (group, self.kernel.axes[axis].groups), (BOOL,))[0]

    def interleave(self, body: Block, slots: Sequence[Value]) -> None:
        items: list[dict[Value, Value]] = [{} for _ in slots]
        # A read-modify-write of a private total is not split: the items of a thread share those.
        run: list[Op] = []
        for op in body.ops:
            run.append(op)
            if len(run) > 1 or op.name == "load" and op.array.scope is Scope.PRIVATE:
                if op.name in PURE or op.name == "load":
                    continue
            for renamed, slot in zip(items, slots):
                for pending in run:
                    self._copy(pending, renamed, slot)
            run.clear()

    def _copy(self, op: Op, renamed: dict[Value, Value], slot: Value) -> None:
        blocks = []
        for block in op.blocks:
            with self.inside(Block([param.type for param in block.params])) as copied:
                renamed.update(zip(block.params, copied.params))
                for inner in block.ops:
                    self._copy(inner, renamed, slot)
                copied.yields = [renamed.get(value, value) for value in block.yields]
            blocks.append(copied)
        args = [slot] if op.name in _SLOTTED else [renamed.get(arg, arg) for arg in op.args]
        self.location = op.location
        types = [result.type for result in op.results]
        renamed.update(zip(op.results, self.emit(op.name, args, types, attr=op.attr, memory=op.memory, blocks=blocks)))
