"""Replaces `retire`, and the padding of kernels with collectives, by plain structured control."""

from __future__ import annotations

from collections.abc import Sequence

from ka.compiler.analysis.uniformity import Level, Uniformity
from ka.compiler.passes.algebra import TRUE
from ka.compiler.passes.check_barriers import check_barriers
from ka.compiler.passes.inactive_items import broadcast_fault, group_items, needs_check, predicate_inactive_items
from ka.compiler.passes.stopping import Stopper
from ka.ir import Block, Kernel, Op, Rewriter, Value
from ka.ir.ops import COLLECTIVES


def lower_retire(kernel: Kernel) -> Kernel:
    """Also makes the barrier check, on the kernel as the user wrote it."""
    names = kernel.body.op_names()
    if names.isdisjoint(COLLECTIVES):
        return Stopper(kernel, lambda op: op.name == "retire").run() if "retire" in names else kernel
    if "retire" in names:
        kernel = _EarlyReturns(kernel).run()
    check_barriers(kernel)
    if "group_broadcast" in names or "in_range" in names:
        kernel = _GroupQueries(kernel).run()
    if "retire" in names:
        # Where a whole group returns together, nobody is left to follow.
        control = Uniformity(kernel).control
        kernel = Stopper(kernel, lambda op: op.name == "retire" and control[op] < Level.ITEM).run()
    return predicate_inactive_items(kernel, "retire")


class _EarlyReturns(Rewriter):
    """`if c: A; return` with `else: B` becomes the same without the `else`, then `B`, which is not conditional."""

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name != "if" or not any(returns := [_always_returns(block) for block in op.blocks]):
            return self.copy(op, args)
        if all(returns):
            results = self.copy(op, args)
            self.emit("retire")
            return results
        leaving, staying = op.blocks if returns[0] else op.blocks[::-1]
        self.when(args[0] if returns[0] else self.op("not", args[0]), lambda: self.inline(leaving))
        return self.inline(staying)


def _always_returns(block: Block) -> bool:
    return any(op.name == "retire" or (op.name == "if" and all(map(_always_returns, op.blocks))) for op in block.ops)


class _GroupQueries(Rewriter):
    """Checks the item of each broadcast, and answers `in_range` where no padding item could ask."""

    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "in_range" and self.source.skips_padding:
            return [TRUE]
        if op.name == "group_broadcast" and needs_check(op):
            items = group_items(self.source)
            site = broadcast_fault(op, f"but the workgroup has {items.value} items. Count from 0 within the group")
            self.emit("check", [self.bounds([args[1]], [items]), args[1]], attr=site)
        return self.copy(op, args)
