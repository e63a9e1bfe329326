"""Moves each of the kernel's own values down to the adjoint that first needs it.

Replaying a whole block before reversing any of it keeps all its values alive at once, which spills registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from ka.compiler.analysis.accesses import Accesses
from ka.compiler.autodiff.flow import dependences, reachable
from ka.ir import Block, Kernel, Memory, Op
from ka.ir.ops import PURE


def compute_late(kernel: Kernel, shadows: Container[Memory | None]) -> None:
    """Reorders in place. An op only ever moves down past one that cannot wait, so a load stays behind its check."""
    ops = list(kernel.body.walk())
    adjoints = reachable(dependences(ops), [value for op in ops if op.memory in shadows for value in op.results])
    read_only = Accesses(kernel).read_only
    accesses = Counter(alias for op in ops if op.memory for alias in kernel.aliases(op.memory))
    has_barriers = any(op.name == "barrier" for op in ops)

    def can_wait(op: Op) -> bool:
        if op.name == "store":  # an output that nothing reads would otherwise call for everything at the start
            return accesses[op.array] == 1 and op.memory not in shadows and not has_barriers
        return adjoints.isdisjoint(op.results) and all(
            inner.name in PURE or inner.name == "if" or (inner.name == "load" and inner.memory in read_only)
            for inner in op.walk()
        )

    for block in kernel.body.all_blocks():
        _reorder(block, {op for op in block.ops if can_wait(op)})


def _reorder(block: Block, waiting: set[Op]) -> None:
    position = {op: n for n, op in enumerate(block.ops)}
    order: list[Op] = []
    for root in [op for op in block.ops if op not in waiting]:
        needed = [root]
        for op in needed:
            for inner in op.walk():
                for value in (*inner.args, *(last for nested in inner.blocks for last in nested.yields)):
                    if value.op in waiting:
                        waiting.remove(value.op)
                        needed.append(value.op)
        order += sorted(needed, key=position.__getitem__)
    block.ops = order + [op for op in block.ops if op in waiting]
