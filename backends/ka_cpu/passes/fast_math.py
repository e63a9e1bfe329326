"""Marks the user's own arithmetic as free to reassociate. The inline math functions depend on the order of theirs."""

from __future__ import annotations

from collections.abc import Sequence

from ka.ir import Kernel, Op, Rewriter, Value
from ka.ir.hints import FAST


def mark_fast_math(kernel: Kernel) -> Kernel:
    return _FastMarker(kernel).run()


class _FastMarker(Rewriter):
    def rewrite(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name in ("add", "sub", "mul", "div") and op.result.type.is_float:
            return [self.pure(op.name, args, op.result.type, FAST)]
        return self.copy(op, args)
