"""Moves out of loops what is the same on every trip: pure ops, leading checks, and loads of read-only arrays."""

from __future__ import annotations

from ka.compiler.analysis.costs import cost
from ka.compiler.analysis.memory_state import MemoryState
from ka.compiler.passes.algebra import TRUE
from ka.ir import Block, Builder, Kernel, Op, Value, const
from ka.ir.ops import LOOPS, OBSERVABLE, PURE


def hoist_invariants(kernel: Kernel) -> None:
    """In place. Only for after differentiation, as ops also leave branches."""
    if kernel.body.op_names() & LOOPS:
        _Hoister(kernel).run()


class _Hoister(Builder):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.memory = MemoryState(kernel)
        self.runs: Value = TRUE  # whether the current loop has any trips

    def run(self) -> None:
        for op in self.edit(self.kernel.body):
            if op.name in LOOPS:
                self.runs = self.op("lt", 0, op.args[0]) if op.name == "for" else TRUE
                self._extract(op.blocks[0], set(op.blocks[0].params), always=True)

    def _extract(self, block: Block, varying: set[Value], always: bool) -> None:
        """`always` is false for a branch inside the loop."""
        kept, leading = [], always  # leading: sure to be reached on the first trip, with nothing seen before it
        for op in block.ops:
            if varying.isdisjoint(op.args):
                if op.name in PURE and (always or cost(op) == 1):
                    self.block.ops.append(op)
                    continue
                if leading and (op.name == "check" or (op.name == "load" and self.memory.is_constant(op.array))):
                    self._if_it_runs(op)
                    continue
            if op.name == "if":
                for branch in op.blocks:
                    self._extract(branch, varying, always=False)
            leading = leading and not any(inner.name in OBSERVABLE for inner in op.walk())
            varying.update(op.results)
            kept.append(op)
        block.ops = kept

    def _if_it_runs(self, op: Op) -> None:
        if self.runs is TRUE:
            self.block.ops.append(op)
            return
        last = self.block.ops[-1] if self.block.ops else None
        if not last or last.name != "if" or last.args[0] is not self.runs or any(arg.op is last for arg in op.args):
            self.control("if", [self.runs], Block(), Block())
        guard = self.block.ops[-1]
        then, otherwise = guard.blocks
        then.ops.append(op)
        for result in op.results:  # the guard takes over the values that later ops use
            op.results = (Value(result.type, op),)
            result.op = guard
            guard.results += (result,)
            then.yields.append(op.result)
            otherwise.yields.append(const(0, result.type))
