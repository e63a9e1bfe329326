"""Runs a loop unmasked when it sits under a test that nearly always holds: of all its indices, or `in_range`.

`if test: A else: B` becomes `if<USUALLY> test: A else: (the original)`. Its second arm is right for any item, so all
the items that run together take it unless the test holds for every one of them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import Kernel, Op, Rewriter, Value
from ka.ir.hints import RESCAN, USUALLY, VERSIONED
from ka.ir.ops import COLLECTIVES

_MAX_COPIED = 150  # ops


def unmask_loops(kernel: Kernel) -> Kernel:
    return _Unmasker(kernel).run() if any(_usual_outcome(op) is not None for op in kernel.body.walk()) else kernel


def _usually_holds(test: Value, depth: int = 8) -> bool:
    op = test.op
    if op and op.name == "and" and depth:
        return all(_usually_holds(arg, depth - 1) for arg in op.args)
    return bool(op and op.name in ("bounds", "in_range"))


def _usual_outcome(op: Op) -> bool | None:
    if op.name != "if":
        return None
    test = op.args[0]
    negated = test.op.args[0] if test.op and test.op.name == "not" else None
    if op.attr not in (VERSIONED, RESCAN) and not _usually_holds(negated or test):
        return None
    outcome = op.attr == VERSIONED or not (op.attr == RESCAN or negated)
    names = op.blocks[0].op_names() | op.blocks[1].op_names()
    is_short = sum(1 for _ in op.blocks[not outcome].walk()) <= _MAX_COPIED
    return outcome if "for" in names and is_short and names.isdisjoint(COLLECTIVES) else None


class _Unmasker(Rewriter):
    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        outcome = _usual_outcome(op)
        if outcome is None:
            return self.copy(op, args)
        usual = self.copy_block(op.blocks[not outcome])
        plain = Rewriter(self.source)
        plain.renamed, plain.location = self.renamed, self.location
        original = plain.build((), lambda: plain.copy(op, args))
        test = args[0] if outcome else self.op("not", args[0])
        return self.emit("if", [test], [result.type for result in op.results], attr=USUALLY, blocks=[usual, original])
